"""Apex's ways to steer the casts of O1 and O4."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from shim.core import casts
from shim.core.policy import OptionError

Function = Callable[..., Any]


@contextmanager
def disable_casts() -> Iterator[None]:
    """A block, or a decorated function, in which this thread casts nothing. It nests, and is valid at every level."""
    with casts.suspended():
        yield


def _decorate(fn: Function, kind: casts.Kind) -> Function:
    if not callable(fn):
        raise OptionError(f"{kind}_function decorates a function, and got {fn!r}.")
    decorated = casts.casting(fn, kind)
    vars(decorated)["__prepare_scriptable__"] = lambda: fn  # TorchScript compiles the function without its casts
    return decorated


def half_function(fn: Function) -> Function:
    """`fn` with its floating arguments cast to the low precision while the casts are on.

    Args:
        fn: Any function. Use this as its decorator.
    """
    return _decorate(fn, "half")


def float_function(fn: Function) -> Function:
    """`fn` with its floating arguments cast to float32 while the casts are on.

    Args:
        fn: Any function. Use this as its decorator.
    """
    return _decorate(fn, "float")


def promote_function(fn: Function) -> Function:
    """`fn` with its floating arguments cast to the widest dtype among them while the casts are on.

    Args:
        fn: Any function. Use this as its decorator.
    """
    return _decorate(fn, "promote")


def register_half_function(module: Any, name: str) -> None:
    """Apply `half_function` to `module.name`, in place of any built-in rule.

    Args:
        module: The module or class that has the function.
        name: The function's name there.
    """
    casts.register(module, name, "half")


def register_float_function(module: Any, name: str) -> None:
    """Apply `float_function` to `module.name`, in place of any built-in rule.

    Args:
        module: The module or class that has the function.
        name: The function's name there.
    """
    casts.register(module, name, "float")


def register_promote_function(module: Any, name: str) -> None:
    """Apply `promote_function` to `module.name`, in place of any built-in rule.

    Args:
        module: The module or class that has the function.
        name: The function's name there.
    """
    casts.register(module, name, "promote")
