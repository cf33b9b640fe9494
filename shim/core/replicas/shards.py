"""Tensors of which each rank holds a part: DTensors, and the flat parameters of FullyShardedDataParallel.

The kernels work on this rank's part. Sums over a tensor are then added up across the ranks.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shim.core import tensor_lists
from shim.kernels.lists import count_none
from shim.torch_private import fsdp


class Layout(NamedTuple):
    """How one parameter is spread over the ranks."""

    split_over: list[dist.ProcessGroup]
    repeated_over: list[dist.ProcessGroup]
    device: torch.device  #: where those groups communicate. An offloaded parameter itself is on the CPU
    wrapper: weakref.ref[Any] | None = None  #: its FullyShardedDataParallel


_layouts = WeakIdKeyDictionary()


def running() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_dtensors(tensors: Sequence[Tensor | None]) -> bool:
    return (kind := fsdp.dtensor_class()) is not None and running() and kind in set(map(type, tensors))


def any_sharded(params: Sequence[Tensor]) -> bool:
    return running() and (has_dtensors(params) or any(map(fsdp.is_flattened, params)))


def local(tensors: list[Any]) -> list[Any]:
    """This rank's part of each, in the same memory. The list itself if it has no DTensor."""
    if not has_dtensors(tensors):
        return tensors
    kind = fsdp.dtensor_class()
    return [fsdp.local_tensor(tensor) if type(tensor) is kind else tensor for tensor in tensors]


def layout(param: Any) -> Layout | None:
    """None for a parameter that this rank holds whole, outside any sharding."""
    if type(param) is fsdp.dtensor_class() and param not in _layouts:
        mesh, repeated = param.device_mesh, [placement.is_replicate() for placement in param.placements]
        groups = ([mesh.get_group(i) for i, flag in enumerate(repeated) if flag is wanted] for wanted in (False, True))
        _layouts[param] = Layout(next(groups), next(groups), torch.empty(0, device=mesh.device_type).device)
    elif fsdp.is_flattened(param) and param not in _layouts:
        for wrapper in fsdp.flat_wrappers():
            found = Layout(*fsdp.flat_groups(wrapper), wrapper.compute_device, weakref.ref(wrapper))
            _layouts.update((member, found) for member in fsdp.flat_members(wrapper))
        if param not in _layouts and gc.get_freeze_count():
            raise RuntimeError(
                "shim can't find the FullyShardedDataParallel that holds these parameters, since gc.freeze() has "
                "hidden it. Call gc.freeze() after the first step."
            )
        _layouts.setdefault(param, None)
    return _layouts.get(param)


def compute_devices(params: Sequence[Tensor]) -> set[torch.device]:
    """Where the sharded ones among these are used. With CPU offload, that is not where they are."""
    return {found.device for found in map(layout, params) if found} if any_sharded(params) else set()


def grads(params: list[Tensor]) -> list[Any]:
    """The gradient of this rank's part of each parameter. All ranks get None in the same rows."""
    found = tensor_lists.grads(params)
    if not running():
        return found
    if has_dtensors(found):
        return local(list(map(_settled, params, found)))
    if count_none(found):
        return [_of_empty_piece(param) if grad is None else grad for param, grad in zip(params, found, strict=True)]
    return found


def _settled(param: Any, grad: Any) -> Any:
    """Tensor parallelism leaves some gradients as each rank's term of a sum."""
    if type(grad) is fsdp.dtensor_class() and grad.placements != param.placements:
        param.grad = grad = grad.detach().redistribute(placements=param.placements).clone()  # the copy waits for it
    return grad


def _of_empty_piece(param: Tensor) -> Tensor | None:
    """FullyShardedDataParallel gives no gradient to a parameter that lies wholly on other ranks."""
    if not (fsdp.is_flattened(param) and param.requires_grad and param.numel() == 0):
        return None
    found = layout(param)
    wrapper = found and found.wrapper and found.wrapper()
    return torch.empty_like(param) if wrapper is not None and fsdp.flat_has_grad(wrapper) else None


def whole(values: Tensor, params: Sequence[Tensor], largest: bool = False) -> Tensor:
    """From numbers for this rank's part of each parameter, their sums (or `largest`) over all parts of it."""
    if not any_sharded(params):
        return values
    layouts = list(map(layout, params))
    rows = values.view(len(params), -1)
    for group, device in {group: found.device for found in layouts if found for group in found.split_over}.items():
        joined = rows.to(device, copy=True)
        dist.all_reduce(joined, dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM, group)
        joined = joined.to(rows.device)
        if not all(split := [found is not None and group in found.split_over for found in layouts]):
            chosen = torch.tensor(split, device="cpu").to(rows.device, non_blocking=True)
            joined = torch.where(chosen[:, None], joined, rows)
        rows = joined
    return rows.view(values.shape)
