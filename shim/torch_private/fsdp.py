"""Internals of DTensor, `fully_shard` and FullyShardedDataParallel. A script that uses none has imported none."""

from __future__ import annotations

import gc
import sys
from typing import Any

from torch import Tensor, nn

from shim.torch_private import RELEASE

_DTENSOR_HOME = "torch.distributed.tensor" if RELEASE >= (2, 5) else "torch.distributed._tensor"
_FULLY_SHARD_HOME = "torch.distributed.fsdp" if RELEASE >= (2, 6) else "torch.distributed._composable.fsdp"


def dtensor_class() -> Any:
    return getattr(sys.modules.get(_DTENSOR_HOME), "DTensor", None)


def local_tensor(dtensor: Any) -> Tensor:
    """As `to_local`, without its autograd function."""
    return dtensor._local_tensor


def is_flattened(param: Tensor) -> bool:
    """Whether a FullyShardedDataParallel has made this a flat parameter, or a piece of one."""
    return "_fsdp_flattened" in vars(param)


def flat_wrappers() -> list[Any]:
    """Every FullyShardedDataParallel with parameters of its own. Nothing leads from those to it, so this searches."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())
    return [item for item in gc.get_objects() if issubclass(type(item), kind) and vars(item).get("_handle")]


def flat_members(wrapper: Any) -> list[Tensor]:
    flat = wrapper._handle.flat_param
    return [flat, *(flat._params or ())]


def flat_has_grad(wrapper: Any) -> bool:
    return wrapper._handle.flat_param.grad is not None


def flat_groups(wrapper: Any) -> tuple[list[Any], list[Any]]:
    """The process groups over which the wrapper splits its parameters, and those over which it repeats them."""
    own, across = [wrapper.process_group], vars(wrapper).get("_inter_node_pg")
    return (own, [] if across is None else [across]) if wrapper._handle.uses_sharded_strategy else ([], own)


def flat_overwrites_grads(wrapper: Any) -> bool:
    """With CPU offload, `.grad` shows the last pass's buffer even after `zero_grad`, and each pass overwrites it."""
    return wrapper._handle._offload_params


def flat_reduces(wrapper: Any) -> bool:
    return wrapper._sync_gradients


def is_fully_sharded(module: nn.Module) -> bool:
    return isinstance(module, getattr(sys.modules.get(_FULLY_SHARD_HOME), "FSDPModule", ()))


def fully_shard_units() -> list[tuple[Any, list[Tensor]]]:
    """Each set of parameters that `fully_shard` reduces together, and those parameters."""
    modules = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", ())
    units: list[Any] = []
    for state in [module._get_fsdp_state() for module in list(modules) if is_fully_sharded(module)]:
        units += state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [(unit, [entry.sharded_param for entry in unit.fsdp_params]) for unit in units if unit is not None]


def unit_reduces(unit: Any) -> bool:
    return unit.reduce_grads and (unit.all_reduce_grads or not unit._is_hsdp)
