"""Copies of containers and batch objects, of the same type, with some of their contents replaced."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, MutableMapping
from types import MemberDescriptorType
from typing import Any

import torch


def attributes(value: Any) -> dict[str, Any]:
    """Read past `__getattr__`, by which many batch classes pass unknown names on to their contents."""
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    for cls in type(value).__mro__:
        for name, slot in vars(cls).items() if "__slots__" in vars(cls) else ():
            if isinstance(slot, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # never set
                    found[name] = slot.__get__(value)
    return found


def tuple_like(old: tuple[Any, ...], items: list[Any]) -> Any:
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


def with_items(old: Any, changed: dict[Any, Any]) -> Any:
    cls: Any = type(old)
    if not changed:
        return old
    if cls is list:
        return [changed.get(i, item) for i, item in enumerate(old)]
    if cls in (dict, OrderedDict) or (isinstance(old, Mapping) and not isinstance(old, MutableMapping)):
        return cls({**old, **changed})
    return _rebuilt(old, changed, _copy_with_items)


def with_attributes(old: Any, changed: dict[str, Any]) -> Any:
    return _rebuilt(old, changed, copy_with_attributes) if changed else old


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
        inner = {name: copy.copy(v) for name, v in attributes(old).items() if isinstance(v, (dict, list))}
        return copy_with_attributes(old, inner)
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


def copy_with_attributes(old: Any, changed: dict[str, Any]) -> Any:
    cls: Any = type(old)
    if hasattr(cls, "__getattr__") and not hasattr(cls, "__copy__"):  # `copy.copy` would call it on an empty object
        new, changed = cls.__new__(cls), {**attributes(old), **changed}
    else:
        new = copy.copy(old)
    for name, item in changed.items():
        object.__setattr__(new, name, item)  # frozen dataclasses refuse `setattr`
    return new
