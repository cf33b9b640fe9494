"""`torch.distributed.checkpoint` with a cast model.

It expects an optimizer to hold the model's own parameters, and a state dict to hold the model's own memory. Here the
first holds masters, and the second float32 copies.
"""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import nn

from shim.core.casts.wrappers import Function, around
from shim.core.model import state_dict as checkpoints
from shim.core.nested.walk import map_tensors
from shim.core.patching import replace, row
from shim.core.weights import masters
from shim.torch_private import distributed_checkpoint as private


class _ByWeights:
    """An optimizer whose groups list the model's weights in place of their masters."""

    def __init__(self, optimizer: Any) -> None:
        self.wrapped = optimizer

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        groups = self.wrapped.param_groups
        return [{**group, "params": list(map(masters.weight_of, group["params"]))} for group in groups]

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)


def _by_weights(optimizer: Any) -> Any:
    params = (param for group in optimizer.param_groups for param in group["params"])
    return _ByWeights(optimizer) if any(masters.weight_of(param) is not param for param in params) else optimizer


@around
def _with_weights(original: Function, model: nn.Module, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
    return original(model, tuple(map(_by_weights, optimizers)), *args, **kwargs)


@around
def _with_masters(original: Function, optimizer: Any) -> Any:
    return original(optimizer.wrapped if isinstance(optimizer, _ByWeights) else optimizer)


@around
def _then_write_back(original: Function, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> None:
    original(state_dict, *args, **kwargs)
    map_tensors(state_dict, checkpoints.write_back)


@row(
    "four functions inside `torch.distributed.checkpoint`",
    when="O2, O3, O5",
    why="It files a master's state under its weight's name, and loading into `model.state_dict()` reaches the model.",
)
def distributed_checkpoints(undo: ExitStack) -> None:
    for name in private.OPTIMIZER_ENTRIES:
        replace(undo, private.naming(), name, _with_weights)
    replace(undo, private.naming(), private.STATE_MAKER, _with_masters)
    replace(undo, private.loading(), private.READER, _then_write_back)


def apply_if_cheap(has_optimizers: bool) -> None:
    """An optimizer has imported most of that package already. A script that only infers is spared the seconds."""
    if has_optimizers or private.is_imported():
        distributed_checkpoints.apply()
