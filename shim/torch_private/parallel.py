"""Private torch names behind `shim.parallel`: DDP's reducer, the engine's callbacks and batch norm's base."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules._functions import SyncBatchNorm as CudaSyncBatchNorm
from torch.nn.modules.batchnorm import _BatchNorm as BatchNormBase
from torch.nn.parallel import DistributedDataParallel

__all__ = ["BatchNormBase", "CudaSyncBatchNorm", "ManualReducer", "after_backward"]


def after_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward ends, after the callbacks queued so far."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


class ManualReducer:
    """The controls that a DDP's `forward` works on its reducer, for use at other times."""

    def __init__(self, ddp: DistributedDataParallel) -> None:
        self.parameters: list[torch.Tensor]
        self.parameters, self.sparse = ddp._build_params_for_reducer()
        self._reducer: Any = ddp.reducer

    def arm(self) -> None:
        """From now on each accumulated gradient is handed in, and each full bucket is all-reduced."""
        self._reducer.prepare_for_forward()
        self._reducer.prepare_for_backward([])

    def hand_in(self, index: int) -> None:
        """Hand in a parameter's gradient as it stands; zeros if it has none. Only valid inside a backward."""
        parameter = self.parameters[index]
        if self.sparse[index] and parameter.grad is None:  # the reducer makes dense zeros only
            parameter.grad = (
                torch.zeros_like(parameter[:0]).to_sparse(1).sparse_resize_(parameter.shape, 1, parameter.dim() - 1)
            )
        self._reducer._autograd_hook(index)

    def sort_buckets(self) -> None:
        """Order the buckets as rank 0's gradients arrived. A collective the first time, then free."""
        self._reducer._rebuild_buckets()

    def disarm(self) -> None:
        """Forget a reduction that an exception cut short."""
        self._reducer._reset_state()
