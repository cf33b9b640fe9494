"""`apex.parallel`, on `torch.distributed` and torch's DistributedDataParallel."""

from torch.distributed import ReduceOp

from shim.parallel import LARC, distributed, optimized_sync_batchnorm, sync_batchnorm
from shim.parallel.convert_syncbn import convert_syncbn_model
from shim.parallel.distributed import DistributedDataParallel, Reducer
from shim.parallel.sync_batchnorm import SyncBatchNorm, create_syncbn_process_group

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "distributed",
    "optimized_sync_batchnorm",
    "sync_batchnorm",
]
