"""Random operations that give a half tensor the numbers that they would give a float32 one."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

#: Their kernels use the generator differently for each dtype. `randn_like`, `dropout` and the rest end up in these.
_OPERATORS = (
    "normal_",
    "uniform_",
    "exponential_",
    "bernoulli_.float",
    "native_dropout",
    "normal.Tensor_Tensor",
    "normal.Tensor_float",
    "normal.float_Tensor",
)
_KEY = "BackendSelect"  # below autograd and autocast, and on every call's way


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)


def _draw(name: str, keys: Any, *args: Any, **kwargs: Any) -> Any:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
    below = keys & torch._C._dispatch_keyset_full_after(getattr(torch._C.DispatchKey, _KEY))
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    if not any(map(_is_half, tensors)):
        return operator.redispatch(below, *args, **kwargs)
    drawn = operator.redispatch(below, *(arg.float() if _is_half(arg) else arg for arg in args), **kwargs)
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    if packet == "uniform_":  # rounding must not reach the upper bound, which scripts take the logarithm of 1 minus
        bounds = [*args[1:], *[0.0, 1.0][len(args) - 1 :]]
        low, high = bounds
        drawn.clamp_(max=high - (high - low) * torch.finfo(dtype).eps / 2)
    if packet.endswith("_"):
        return args[0].copy_(drawn)
    return (drawn[0].to(dtype), drawn[1]) if packet == "native_dropout" else drawn.to(dtype)


@functools.cache  # which also keeps the library alive
def draw_in_float32() -> torch.library.Library:
    """From now on, for the whole process."""
    library = torch.library.Library("aten", "IMPL")
    for name in _OPERATORS:
        library.impl(name, functools.partial(_draw, name), _KEY, with_keyset=True)
    return library


def has_values(tensor: Tensor) -> bool:
    """False inside `vmap` and its kin, and for meta, lazy, nested and sparse tensors."""
    plain = not (tensor.is_meta or tensor.is_nested or torch.nn.parameter.is_lazy(tensor))
    return plain and torch._C._has_storage(tensor) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
