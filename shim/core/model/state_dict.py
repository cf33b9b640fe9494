"""A half model's `state_dict` in float32, and loading one, with all the digits of its weights and buffers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shim.core.model import harm
from shim.core.policy import HALVES
from shim.core.weights import masters
from shim.torch_private import modules as private

# A module's buffers as they were before rounding. By name, since moving a model replaces its buffers.
_UNROUNDED = "_shim_unrounded"
_SMALL = 2**16  # elements: up to here a copy stays on the GPU, since taking it to the host means a wait
# The float32 copies that state dicts still hold, so that a tied weight is one tensor under all its names.
_copies: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()
_origins = WeakIdKeyDictionary()  # each of those copies -> a weak reference to its module, and its name there


class _Unrounded(dict[str, Tensor]):
    def __reduce__(self) -> tuple[Any, ...]:
        """A model that was moved to the CPU must open where there is no GPU."""
        return dict, ({name: value.to("cpu") for name, value in self.items()},)


def has_hooks(module: nn.Module) -> bool:
    return private.has_state_dict_hook(module, save_as_float32)


def add_hooks(module: nn.Module) -> None:
    if not has_hooks(module):
        private.add_checkpoint_hooks(module, save_as_float32, load)


def remove_hooks(module: nn.Module) -> None:
    private.remove_checkpoint_hooks(module, save_as_float32, load)
    vars(module).pop(_UNROUNDED, None)


def remember_buffer(module: nn.Module, name: str, value: Tensor, dtype: torch.dtype) -> None:
    """Keep the digits that `value` loses as a buffer of this dtype."""
    if nn.parameter.is_lazy(value) or value.is_meta or value.layout != torch.strided or type(value) is not Tensor:
        return
    value = value.detach().to(value.device if value.numel() <= _SMALL else "cpu", torch.float32, copy=True)
    kept = vars(module)[_UNROUNDED] = _Unrounded({**vars(module).get(_UNROUNDED, {}), name: value})
    if value.is_cpu and torch.equal(value.to(dtype).float(), value):  # such as a mask
        del kept[name]


def full_precision(module: nn.Module, name: str, tensor: Tensor) -> Tensor:
    """A half parameter or buffer in float32: its unrounded value wherever that still rounds to it."""
    if nn.parameter.is_lazy(tensor):
        return tensor.data.float()
    if isinstance(tensor, nn.Parameter):
        return masters.full_precision(tensor)
    kept, rounded = vars(module).get(_UNROUNDED, {}).get(name), tensor.detach()
    if kept is None or kept.shape != rounded.shape:
        return rounded.float()
    kept, value = kept.to(rounded.device), rounded.float()
    return torch.where(kept.to(rounded.dtype) == rounded, kept, value, out=value)


def _halves(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module, str, Tensor]]:
    """The half tensors that this module's hooks answer for, each with its key, its owner and its name there.

    They include those of submodules without hooks: a parametrization moves a weight into a new one.
    """
    for name, tensor in private.floats(module):
        if tensor.dtype in HALVES and not nn.parameter.is_lazy(tensor):
            yield prefix + name, module, name, tensor
    for name, child in private.children(module):
        if not has_hooks(child):
            yield from _halves(child, f"{prefix}{name}.")


def save_as_float32(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key, owner, name, tensor in _halves(module, prefix):
        saved = state.get(key)
        if not isinstance(saved, Tensor) or saved.dtype not in HALVES or saved is tensor:  # the last is `keep_vars`
            continue
        wide = _copies.get((id(state), id(tensor)))
        if wide is None or not any(value is wide for value in state.values()):  # ids are reused
            wide = _copies[id(state), id(tensor)] = full_precision(owner, name, tensor)
            _origins[wide] = weakref.ref(owner), name
        state[key] = wide


def load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
    found = [item for item in _halves(module, prefix) if isinstance(state.get(item[0]), Tensor)]
    harm.warn_of_infinities([(key, state[key], tensor.dtype) for key, _, _, tensor in found], "load_state_dict")
    for key, owner, name, tensor in found:
        value = state[key].detach()
        if metadata.get("assign_to_params_buffers"):  # the model stays half; `state` is torch's copy of the caller's
            state[key] = state[key].to(tensor.dtype)
        if not _fits(value, tensor):
            continue
        if not isinstance(tensor, nn.Parameter):
            remember_buffer(owner, name, value.reshape(tensor.shape), tensor.dtype)
        elif not metadata.get("assign_to_params_buffers"):
            masters.load(tensor, value.reshape(tensor.shape))


def write_back(copy: Tensor) -> Tensor:
    """If this is a state dict's float32 copy of a half tensor, give the model its present value."""
    reference, name = _origins.get(copy, (lambda: None, ""))
    if (owner := reference()) is not None and (tensor := dict(private.floats(owner)).get(name)) is not None:
        load(owner, {name: copy}, "", {})
        with torch.no_grad():
            tensor.copy_(copy)
    return copy


def _fits(value: Tensor, weight: Tensor) -> bool:
    """Whether torch will copy `value` into `weight`. It takes one element for a scalar, as very old files have it."""
    same_shape = value.shape == weight.shape or (weight.dim() == 0 and value.shape == (1,))
    return same_shape and not value.is_meta and value.layout == weight.layout == torch.strided
