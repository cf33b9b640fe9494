"""Answers for a name that a module lacks, without adding it to the module: `dir` and `import *` stay as they are."""

from __future__ import annotations

import functools
from types import ModuleType

from . import probes
from .wrapping import unseen

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .rule import Function


def serve(module: ModuleType, name: str, make: Callable[[], Any]) -> None:
    """Answer for `name` where the module, with its own `__getattr__`, has no answer."""
    # A lazy package has a class of its own, and may build itself anew in the middle of a run.
    is_lazy = hasattr(type(module), "__getattr__")
    home = type(module) if is_lazy else module
    lookup = vars(home).get("__getattr__")
    if not isinstance(lookup, _Lookup):
        lookup = _Lookup(module, home.__getattr__ if is_lazy else lookup)  # type: ignore[union-attr]
        home.__getattr__ = lookup  # type: ignore[union-attr,method-assign,assignment]
    lookup.makers[module.__name__, name] = make


class _Lookup:
    """The `__getattr__` of a module, or of a class of modules."""

    def __init__(self, module: ModuleType, own: Function | None) -> None:
        self.module, self.own = module.__name__, own
        self.makers: dict[tuple[str, str], Callable[[], Any]] = {}
        self.gone: dict[tuple[str, str], bool] = {}

    def __get__(self, module: ModuleType | None, owner: type | None = None) -> Function:
        if module is None:
            return lambda module, name: self.__get__(module)(name)
        assert self.own is not None
        return functools.partial(self._answer, module.__name__, self.own.__get__(module))

    @unseen
    def __call__(self, name: str) -> Any:
        return self._answer(self.module, self.own, name)

    @unseen
    def _answer(self, module: str, own: Function | None, name: str) -> Any:
        key = module, name
        if key in self.makers and not probes.is_probe():
            if key not in self.gone:
                self.gone[key] = own is None or _refuses(own, name)
            if self.gone[key]:
                return self.makers[key]()
        if own is None:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return own(name)


def _refuses(lookup: Function, name: str) -> bool:
    import warnings

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # numpy warns about some names and then refuses them
        try:
            lookup(name)
        except AttributeError:
            return True
    return False
