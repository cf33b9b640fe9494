"""Casting an object through its own `to` method, which knows what must stay float32, such as box coordinates."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shim.core import rebuilding

_CONVERSIONS = (Tensor.to, Tensor.type, torch.as_tensor)


class _FloatsOnly(TorchFunctionMode):
    """Most `to` methods pass their argument on to every tensor, which would make token ids half."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.converted = dtype, False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if args and isinstance(args[0], Tensor) and isinstance(result, Tensor):
            if func in _CONVERSIONS and not args[0].is_floating_point() and result.dtype == self.dtype:
                return args[0]
            self.converted |= result.dtype != args[0].dtype  # by any means: some call `half()`
        return result


def is_batch(value: Any) -> bool:
    return callable(getattr(type(value), "to", None)) and not isinstance(value, (Tensor, torch.nn.Module))


def cast(batch: Any, dtype: torch.dtype) -> tuple[bool, Any]:
    """Whether its `to` takes a dtype, and what that gives with the integers kept: None if it casts nothing."""
    try:
        twin = _unshared(batch, {})  # many of these methods work in place
        with _FloatsOnly(dtype) as mode:
            result = twin.to(dtype)
    except Exception:  # it takes only a device, and may say so in any way
        return False, None
    return True, (twin if result is None else result) if mode.converted else None


def _unshared(value: Any, seen: dict[int, Any]) -> Any:
    """A copy of a batch object, and of the plain containers and batch objects in it. Tensors are shared."""
    if id(value) in seen:
        return seen[id(value)]
    if type(value) in (list, tuple):
        return type(value)(_unshared(item, seen) for item in value)
    if type(value) in (dict, OrderedDict):
        return type(value)((key, _unshared(item, seen)) for key, item in value.items())
    if not is_batch(value):
        return value
    new = seen[id(value)] = rebuilding.copy_with_attributes(value, {})
    for name, item in rebuilding.attributes(new).items():
        object.__setattr__(new, name, _unshared(item, seen))
    return new
