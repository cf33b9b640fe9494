"""Internals of torch's DistributedDataParallel."""

from __future__ import annotations

from torch import Tensor, nn


def reduced_parameters(module: nn.Module) -> list[Tensor]:
    """The parameters that a DDP round `module` keeps equal across ranks."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    return [parameter for name, parameter in module.named_parameters() if name not in ignored]


def may_leave_early(ddp: nn.parallel.DistributedDataParallel) -> bool:
    """Whether `join` lets some ranks train on after others have run out of data."""
    return ddp._join_config.enable and not ddp._join_config.throw_on_early_termination
