"""Puts a wrapper in a function's place, such that pickle, compilers and dispatch tables still know the function."""

from __future__ import annotations

import functools
import sys
from types import FunctionType, ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .rule import Function

#: Called with each wrapper and the function that it replaces, for a library that knows its functions by identity.
on_wrap: list[Function] = []


def unseen(function: Any) -> Any:
    """Have warnings name this function's caller in its place. `warnings` passes over files with these two words."""
    function.__code__ = function.__code__.replace(co_filename=f"{__file__} (unseen, like importlib._bootstrap)")
    return function


def assign(owner: Any, name: str, value: Any) -> None:
    try:
        setattr(owner, name, value)
    except TypeError:  # a class written in C, such as numpy's array
        import ctypes
        import gc

        gc.get_referents(vars(owner))[0][name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(owner))


class _Builtin(staticmethod):
    """Stands for a function written in C: it equals that function, and becomes no method when a class holds it."""

    original: Function

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        return type(self.original)

    def __eq__(self, other: object) -> bool:
        return other is self or self.original == other

    def __hash__(self) -> int:
        return hash(self.original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce__(self) -> str:
        return self.__qualname__  # type: ignore[attr-defined]


def wrap(owner: Any, module: str, path: str, wrapping: Callable[[Function], Function]) -> None:
    """Replace the function at `path` in `module` with `wrapping` of it. `owner` holds it: a module or a class."""
    name = path.rpartition(".")[2]
    stored: Any = vars(owner).get(name) if isinstance(owner, type) else None
    binding = type(stored) if isinstance(stored, staticmethod | classmethod) else None
    original: Any = stored.__func__ if binding else getattr(owner, name, None)
    if original is None:
        return
    is_python = isinstance(original, FunctionType)
    wrapper: Any = functools.update_wrapper(wrapping(original), original, updated=())
    wrapper.__code__ = unseen(wrapper).__code__.replace(co_name=name)  # the compiler caches by code object
    if is_python:
        vars(wrapper).update({**vars(original), "__wrapped__": original})
    home = sys.modules.get(getattr(original, "__module__", None) or "")
    if is_python and getattr(home, wrapper.__name__, None) is original:
        setattr(home, wrapper.__name__, wrapper)
    else:
        wrapper.__module__, wrapper.__qualname__ = module, path
    if isinstance(owner, ModuleType) and not is_python:
        wrapper = _Builtin(wrapper)
        wrapper.original = original
    assign(owner, name, binding(wrapper) if binding else wrapper)
    for listener in on_wrap:
        listener(wrapper, original)
