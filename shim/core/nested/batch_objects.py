"""Casting an object through its own `to` method, which knows what must stay float32, such as box coordinates."""

from __future__ import annotations

import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shim.core.nested import rebuild as rebuilding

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
            if args[0].is_floating_point() and result.is_floating_point():  # by any means: some call `half()`
                self.converted |= result.dtype != args[0].dtype
        return result


def is_batch(value: Any) -> bool:
    return callable(getattr(type(value), "to", None)) and not isinstance(value, (Tensor, torch.nn.Module))


def cast(batch: Any, dtype: torch.dtype) -> tuple[bool, Any]:
    """Whether its `to` takes a dtype, and what that gives with the integers kept: None if it casts nothing."""
    try:
        twin = _unshared(batch, {})  # many of these methods work in place
        with _FloatsOnly(dtype) as mode:
            result = twin.to(dtype)
    except Exception:  # it takes only a device, and may say so in any way; or it holds a module
        return False, None
    result = twin if result is None else result
    before = rebuilding.attributes(batch)
    for name, item in rebuilding.attributes(result).items():
        if item is dtype and not isinstance(before.get(name), torch.dtype):  # it has taken the dtype for a device
            return False, None
    return True, result if mode.converted else None


def _unshared(value: Any, seen: dict[int, Any]) -> Any:
    """A copy of a batch object, and of the containers and batch objects in it. Tensors are shared."""
    if isinstance(value, torch.nn.Module):
        raise TypeError("`to` would cast this module in place")
    if id(value) in seen or isinstance(value, Tensor | type):
        return seen.get(id(value), value)
    if isinstance(value, tuple):
        return rebuilding.tuple_like(value, [_unshared(item, seen) for item in value])
    if isinstance(value, list | deque | UserList | Mapping):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return rebuilding.with_items(value, {key: _unshared(item, seen) for key, item in items})
    if not (is_batch(value) or isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value)):
        return value
    new = seen[id(value)] = rebuilding.copy_with_attributes(value, {})
    for name, item in rebuilding.attributes(new).items():
        object.__setattr__(new, name, _unshared(item, seen))
    return new
