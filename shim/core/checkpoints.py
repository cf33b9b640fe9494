"""A half model's `state_dict` in float32, and loading one without losing the masters' precision."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from shim.core import masters
from shim.core.policy import HALVES
from shim.torch_private import modules as private

# The float32 copies that state dicts still hold, so that a tied weight is one tensor under all its names.
_copies: weakref.WeakValueDictionary[tuple[int, int], Tensor] = weakref.WeakValueDictionary()


def has_hooks(module: nn.Module) -> bool:
    return private.has_state_dict_hook(module, widen)


def add_hooks(module: nn.Module) -> None:
    if not has_hooks(module):
        private.add_checkpoint_hooks(module, widen, load)


def widen(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for name, tensor in private.parameters(module) + private.buffers(module):
        saved = state.get(prefix + name)
        if not isinstance(saved, Tensor) or saved.dtype not in HALVES or saved is tensor:  # the last is `keep_vars`
            continue
        key = (id(state), id(tensor))
        wide = _copies.get(key)
        if wide is None or not any(value is wide for value in state.values()):  # ids are reused
            is_weight = isinstance(tensor, nn.Parameter)
            wide = _copies[key] = masters.full_precision(tensor) if is_weight else saved.float()
        state[prefix + name] = wide


def load(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
    for name, tensor in private.parameters(module) + private.buffers(module):
        value = state.get(prefix + name)
        if tensor.dtype not in HALVES or not isinstance(value, Tensor) or nn.parameter.is_lazy(tensor):
            continue
        if metadata.get("assign_to_params_buffers"):  # the model stays half; `state` is torch's copy of the caller's
            state[prefix + name] = value.to(tensor.dtype)
        elif isinstance(tensor, nn.Parameter) and _fits(value, tensor):
            masters.load(tensor, value.detach().reshape(tensor.shape))


def _fits(value: Tensor, weight: Tensor) -> bool:
    """Whether torch will copy `value` into `weight`. It takes one element for a scalar, as very old files have it."""
    same_shape = value.shape == weight.shape or (weight.dim() == 0 and value.shape == (1,))
    return same_shape and not value.is_meta and value.layout == weight.layout == torch.strided
