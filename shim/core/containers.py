"""Mapping a function over the tensors inside nested arguments and results."""

from __future__ import annotations

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

TensorMap = Callable[[Tensor], Any]

_ATOMS = (type(None), bool, int, float, str, bytes, type, torch.nn.Module)


def map_tensors(value: Any, fn: TensorMap) -> Any:
    """`value` with `fn` applied to every tensor in it. `value` itself is never changed.

    Containers keep their type, and one in which nothing changes comes back as the same object. Besides Python's
    containers this opens dataclasses, namespaces and batch objects, which are known by their `to` method.
    """
    return _map(value, fn, ())


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating tensors in `dtype`."""
    return map_tensors(value, lambda t: t.to(dtype) if t.is_floating_point() and t.dtype != dtype else t)


def _map(value: Any, fn: TensorMap, parents: tuple[Any, ...]) -> Any:
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, _ATOMS) or any(value is parent for parent in parents):
        return value
    parents = (*parents, value)

    def changes(items: Any) -> dict[Any, Any]:
        mapped = [(key, old, _map(old, fn, parents)) for key, old in items]
        return {key: new for key, old, new in mapped if new is not old}

    if isinstance(value, tuple):
        changed = changes(enumerate(value))
        return _tuple_like(value, [changed.get(i, old) for i, old in enumerate(value)]) if changed else value
    if isinstance(value, (list, deque, UserList)):
        return _with_items(value, changes(enumerate(value)))
    if isinstance(value, Mapping):
        return _with_items(value, changes(value.items()))
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return _with_attributes(value, changes([(name, getattr(value, name)) for name in names]))
    if isinstance(value, SimpleNamespace) or callable(getattr(type(value), "to", None)):
        # Calling `to(dtype)` instead would make token ids half in most batch classes.
        return _with_attributes(value, changes(_attributes(value).items()))
    return value


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    for cls in type(value).__mro__:
        slots = getattr(cls, "__slots__", ())
        for name in [slots] if isinstance(slots, str) else slots:
            if not name.startswith("__") and hasattr(value, name):
                found[name] = getattr(value, name)
    return found


def _tuple_like(old: tuple[Any, ...], items: list[Any]) -> Any:
    cls: Any = type(old)
    if cls is tuple:
        return tuple(items)
    if hasattr(cls, "_fields"):
        return cls(*items) if torch.compiler.is_compiling() else cls._make(items)
    if hasattr(cls, "n_fields"):  # a struct sequence, such as the result of `torch.max`
        return cls(items)
    new = tuple.__new__(cls, items)
    if hasattr(old, "__dict__"):
        vars(new).update(vars(old))
    return new


def _with_items(old: Any, changed: dict[Any, Any]) -> Any:
    if not changed:
        return old
    if isinstance(old, Mapping) and (type(old) is dict or not isinstance(old, MutableMapping)):
        return type(old)({**old, **changed})  # type: ignore[call-arg]
    new = list(old) if type(old) is list else _shallow_copy(old)
    for key, item in changed.items():
        new[key] = item
    return new


def _shallow_copy(old: Any) -> Any:
    """A copy whose items can be set without reaching `old`. No constructor runs: their signatures vary."""
    if not isinstance(old, (dict, list, deque)):
        # A wrapper keeps its items in an attribute, which the copy must not share.
        inner = {name: copy.copy(v) for name, v in _attributes(old).items() if isinstance(v, (dict, list))}
        return _with_attributes(old, inner) if inner else copy.copy(old)
    if isinstance(old, dict) and getattr(old, "__dict__", None) is old:  # the `self.__dict__ = self` idiom
        new = dict.__new__(type(old))
        dict.update(new, old)
        new.__dict__ = new
        return new
    try:
        return copy.copy(old)
    except (KeyError, TypeError):  # `__getattr__ = dict.__getitem__`, or an OrderedDict with required arguments
        new = type(old).__new__(type(old))
        vars(new).update(vars(old))
        for key, item in old.items():  # type: ignore[union-attr]
            new[key] = item
        return new


def _with_attributes(old: Any, changed: dict[str, Any]) -> Any:
    if not changed:
        return old
    new = copy.copy(old)
    for name, item in changed.items():
        object.__setattr__(new, name, item)  # frozen dataclasses refuse `setattr`
    return new
