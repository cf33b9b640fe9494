"""Mapping a function over the tensors inside nested arguments and results."""

from __future__ import annotations

import copy
import dataclasses
from collections import OrderedDict, UserList, deque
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
    return _map(value, fn, [], ())


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating tensors in `dtype`."""
    return map_tensors(value, lambda t: t.to(dtype) if t.is_floating_point() and t.dtype != dtype else t)


def _map(value: Any, fn: TensorMap, replaced: list[Tensor], parents: tuple[int, ...]) -> Any:
    """`replaced` grows with each change, since `torch.compile` cannot compare containers by identity."""
    if isinstance(value, Tensor):
        result = fn(value)
        if result is not value:
            replaced.append(value)
        return result
    if isinstance(value, _ATOMS):
        return value
    if not torch.compiler.is_compiling():
        if id(value) in parents:
            return value
        parents = (*parents, id(value))

    def changes(items: Any) -> dict[Any, Any]:
        found = {}
        for key, old in items:
            count = len(replaced)
            new = _map(old, fn, replaced, parents)
            if len(replaced) > count:
                found[key] = new
        return found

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
    if hasattr(old, "_fields"):
        return cls(*items) if torch.compiler.is_compiling() else cls._make(items)
    if hasattr(old, "n_fields"):  # a struct sequence, such as the result of `torch.max`
        return cls(items)
    new = tuple.__new__(cls, items)
    if hasattr(old, "__dict__"):
        vars(new).update(vars(old))
    return new


def _with_items(old: Any, changed: dict[Any, Any]) -> Any:
    cls: Any = type(old)
    if not changed:
        return old
    if cls is list:
        return [changed.get(i, item) for i, item in enumerate(old)]
    if cls in (dict, OrderedDict) or (isinstance(old, Mapping) and not isinstance(old, MutableMapping)):
        return cls({**old, **changed})
    return _rebuilt(old, changed, _copy_with_items)


def _with_attributes(old: Any, changed: dict[str, Any]) -> Any:
    return _rebuilt(old, changed, _copy_with_attributes) if changed else old


def _rebuilt(old: Any, changed: dict[Any, Any], copier: Callable[[Any, Any], Any]) -> Any:
    """The compiler cannot trace `copy.copy`, or traces it wrongly. It can call a dataclass's constructor."""
    if not torch.compiler.is_dynamo_compiling():
        return copier(old, changed)
    if dataclasses.is_dataclass(old) and all(field.init for field in dataclasses.fields(old)):
        values = {field.name: getattr(old, field.name) for field in dataclasses.fields(old)}
        if all(key in values for key in changed) and (isinstance(old, dict) or not hasattr(old, "__post_init__")):
            return type(old)(**{**values, **changed})  # type: ignore[misc]
    return torch.compiler.disable(copier)(old, changed)


def _copy_with_items(old: Any, changed: dict[Any, Any]) -> Any:
    new = _shallow_copy(old)
    for key, item in changed.items():
        new[key] = item
    return new


def _shallow_copy(old: Any) -> Any:
    """A copy whose items can be set without reaching `old`."""
    if not isinstance(old, (dict, list, deque)):
        # A wrapper keeps its items in an attribute, which the copy must not share.
        inner = {name: copy.copy(v) for name, v in _attributes(old).items() if isinstance(v, (dict, list))}
        return _copy_with_attributes(old, inner)
    cls: Any = type(old)
    if getattr(old, "__dict__", None) is old:  # the `self.__dict__ = self` idiom
        new = cls.__new__(cls)
        new.update(old)
        new.__dict__ = new
        return new
    try:
        return copy.copy(old)
    except (KeyError, TypeError):  # `__getattr__ = dict.__getitem__`, or an OrderedDict with required arguments
        new = cls.__new__(cls)
        vars(new).update(vars(old))
        for key, item in old.items():  # type: ignore[union-attr]
            new[key] = item
        return new


def _copy_with_attributes(old: Any, changed: dict[str, Any]) -> Any:
    new = copy.copy(old)
    for name, item in changed.items():
        object.__setattr__(new, name, item)  # frozen dataclasses refuse `setattr`
    return new
