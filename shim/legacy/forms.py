"""Repairs that many rows share: an argument was renamed, dropped, or made keyword-only."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .rule import Function


def renamed(**new_names: str) -> Function:
    """A repair for keywords that have another name today, given as `old="new"`."""

    def repair(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not any(old in kwargs and new not in kwargs for old, new in new_names.items()):
            return NotImplemented
        return function(*args, **{new_names.get(name, name): value for name, value in kwargs.items()})

    return repair


def dropped(*names: str) -> Function:
    """A repair for keywords that are gone and had no bearing on the result."""

    def repair(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.keys() & names:
            return NotImplemented
        return function(*args, **{name: value for name, value in kwargs.items() if name not in names})

    return repair


def positional(order: str, **old_defaults: Any) -> Function:
    """A repair for arguments that must be named today. `order` has their names, as they used to follow each other."""
    names = order.split()

    def repair(function: Function, /, *args: Any, **kwargs: Any) -> Any:
        import inspect

        named = dict(zip(names, args, strict=False))
        signature = inspect.signature(function)
        try:
            signature.bind(*args, **kwargs)
        except TypeError:
            if len(args) <= len(names) and not named.keys() & kwargs:
                return function(**{**old_defaults, **named, **kwargs})
        return NotImplemented

    return repair
