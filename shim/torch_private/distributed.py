"""Internals of torch's DistributedDataParallel."""

from __future__ import annotations

import gc
import weakref

from torch import Tensor, nn
from torch.distributed.algorithms.join import Join

_ended: weakref.WeakKeyDictionary[nn.Module, object] = weakref.WeakKeyDictionary()  # the setting of a finished `join`


def reduced_parameters(module: nn.Module) -> list[Tensor]:
    """The parameters that a DDP round `module` keeps equal across ranks."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return [parameter for name, parameter in module.named_parameters() if name not in ignored]


def may_leave_early(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether `join` lets some ranks train on after others have run out of data."""
    config = ddp._join_config
    if not config.enable or config.throw_on_early_termination or _ended.get(ddp) is config:
        return False
    # The setting outlasts its block, so only the context manager's own life shows whether that is still open.
    if any(issubclass(type(item), Join) and ddp in item._joinables for item in gc.get_objects()):
        return True
    _ended[ddp] = config
    return False
