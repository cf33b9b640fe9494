"""The kinds of rule, and how each takes effect.

A target is written "module:attribute", as in "numpy:float" or "torch:Tensor.view".
"""

from __future__ import annotations

import functools
import importlib
import sys
from types import ModuleType

from . import probes, settings
from .serving import serve
from .summary import note
from .wrapping import assign, wrap

TYPE_CHECKING = False  # importing typing would cost each child process more than all of this
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Function = Callable[..., Any]

_MISSING = object()


@functools.cache
def resolve(path: str) -> Any:
    """The object at "module:attribute", or the module. A leading dot means a module in `stand_ins`."""
    module, _, attributes = path.partition(":")
    found = importlib.import_module(module, f"{__package__}.stand_ins")
    return functools.reduce(getattr, attributes.split("."), found) if attributes else found


def _found(stand_in: Any) -> Any:
    return resolve(stand_in) if isinstance(stand_in, str) else stand_in


class Rule:
    """One row. `since` is the release that made the change, and `what` is the row's text in the docs."""

    def __init__(self, target: str, since: str, what: str) -> None:
        self.module, _, self.path = target.partition(":")
        self.name = self.path.rpartition(".")[2]
        self.since, self.what = since, what
        self.dotted = self.label = target.replace(":", ".")

    def is_wanted(self) -> bool:
        return True

    def apply(self, module: ModuleType) -> None:
        """Take effect in `module`, which has just been imported. A release without the target is left alone."""
        owner: Any = module
        for step in self.path.split(".")[:-1]:
            owner = getattr(owner, step, None)
        if owner is not None:
            self.change(owner)

    def change(self, owner: Any) -> None:
        raise NotImplementedError

    def wrap(self, owner: Any, wrapping: Callable[[Function], Function]) -> None:
        wrap(owner, self.module, self.path, wrapping)


class Module(Rule):
    """A module that is gone. The import system asks for it only after every other finder has failed."""

    def __init__(self, name: str, since: str, stand_in: str, what: str = "") -> None:
        parent, _, child = name.rpartition(".")
        super().__init__(
            f"{parent}:{child}" if parent else name,
            since,
            what or ("as it was" if stand_in[0] == "." else f"`{stand_in}`"),
        )
        self.stand_in = stand_in

    def change(self, owner: Any) -> None:
        if self.path:  # old packages imported their modules, so scripts reach them as attributes
            serve(owner, self.name, lambda: importlib.import_module(self.dotted))

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        source = resolve(self.stand_in)
        vars(module).update({name: value for name, value in vars(source).items() if not name.startswith("__")})
        note(self.label)


class ShadowedModule(Module):
    """A module whose name now belongs to a function. It counts as imported, since an import would overwrite that."""

    def change(self, owner: Any) -> None:
        def look_up(name: str) -> Any:
            if name.startswith("_") or probes.is_probe():
                raise AttributeError(f"module {self.dotted!r} has no attribute {name!r}")
            note(self.label)
            return getattr(resolve(self.stand_in), name)

        vars(sys.modules.setdefault(self.dotted, ModuleType(self.dotted)))["__getattr__"] = look_up


class Name(Rule):
    """A name that is gone. `stand_in` is a path for `resolve`, or the value itself.

    With `stub`, some releases keep the name only to raise an error that says it was removed.
    """

    def __init__(self, target: str, since: str, stand_in: Any, what: str = "", *, stub: bool = False) -> None:
        is_public = isinstance(stand_in, str) and not stand_in.startswith(".")
        same = f"`{stand_in.removeprefix('builtins:').replace(':', '.')}`" if is_public else "as it was"
        super().__init__(target, since, what or same)
        self.stand_in, self.stub = stand_in, stub

    def value(self) -> Any:
        note(self.label)
        return _found(self.stand_in)

    def change(self, owner: Any) -> None:
        is_module = isinstance(owner, ModuleType)
        present = vars(owner).get(self.name, _MISSING) if is_module else getattr(owner, self.name, _MISSING)
        if present is _MISSING and is_module:
            serve(owner, self.name, self.value)
        elif present is _MISSING:
            assign(owner, self.name, _Attribute(self, None))
        elif self.stub and callable(present):
            self.wrap(owner, self._instead_of_stub)
        elif self.stub:
            assign(owner, self.name, _Attribute(self, present))

    def _instead_of_stub(self, original: Function) -> Function:
        value = self.value

        def restored(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs)
            except (RuntimeError, TypeError) as error:
                if isinstance(error, RuntimeError) and "removed" not in str(error):
                    raise
            return value()(*args, **kwargs)

        return restored


class _Attribute:
    """A restored method or property. An instance's own attribute of that name comes first."""

    def __init__(self, rule: Name, stub: Any) -> None:
        self.rule, self.stub = rule, stub

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if self.stub is not None and instance is not None:
            try:
                return self.stub.__get__(instance, owner)
            except AttributeError:
                pass
        # TorchScript and others walk through every attribute of a class, which is no use of the rule.
        value = _found(self.rule.stand_in) if probes.is_probe() else self.rule.value()
        return value.__get__(instance, owner) if hasattr(type(value), "__get__") else value


class Call(Rule):
    """A call form that raises today.

    After the error, `repair(function, *args, **kwargs)` gives the old result. If the call is not of that form, because
    the arguments don't fit `repair` or it returns NotImplemented, the error stands. With `first`, `repair` is asked
    before the call: it must then accept only calls that are certain to fail. `repair` may be a path for `resolve`.
    """

    def __init__(self, target: str, since: str, what: str, repair: Function | str, *, first: bool = False) -> None:
        super().__init__(target, since, what)
        self.repair, self.first = repair, first
        self.label = f"{self.dotted.removesuffix('.__init__')}: {what.replace('`', '')}"

    def change(self, owner: Any) -> None:
        self.wrap(owner, self._asking_first if self.first else self._asking_after_error)

    def _asking_after_error(self, original: Function) -> Function:
        label, repair = self.label, self.repair

        def restored(*args: Any, **kwargs: Any) -> Any:
            try:
                return original(*args, **kwargs) if kwargs else original(*args)  # the second form copies no dict
            except Exception as error:
                result = _attempt(repair, original, args, kwargs)
                if result is NotImplemented:
                    error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # without this frame
                    raise
            note(label)
            return result

        return restored

    def _asking_first(self, original: Function) -> Function:
        label, repair = self.label, self.repair

        def restored(*args: Any, **kwargs: Any) -> Any:
            result = _attempt(repair, original, args, kwargs)
            if result is NotImplemented:
                return original(*args, **kwargs)
            note(label)
            return result

        return restored


def _attempt(repair: Function | str, original: Function, args: Any, kwargs: Any) -> Any:
    function = _found(repair)
    try:
        return function(original, *args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is None:  # `repair` never started
            return NotImplemented
        raise


class CalledModule(Call):
    """A function whose name now belongs to a module. `repair` is that function."""

    def change(self, owner: Any) -> None:
        def call(module: ModuleType, *args: Any, **kwargs: Any) -> Any:
            note(self.label)
            return _found(self.repair)(*args, **kwargs)

        getattr(owner, self.name).__class__ = type("module", (ModuleType,), {"__call__": call})


class Around(Call):
    """A call that needs work both before and after it. `repair(function, used, *args, **kwargs)` makes every call."""

    def change(self, owner: Any) -> None:
        label, repair = self.label, self.repair

        def wrapping(original: Function) -> Function:
            def restored(*args: Any, **kwargs: Any) -> Any:
                return _found(repair)(original, lambda: note(label), *args, **kwargs)

            return restored

        self.wrap(owner, wrapping)


class Change(Call):
    """A call that works today with another result. It applies only if `--torch` names a release before `since`."""

    def __init__(self, target: str, since: str, what: str, repair: Function | str) -> None:
        super().__init__(target, since, what, repair, first=True)

    def is_wanted(self) -> bool:
        asked = settings.old_torch()
        return asked is not None and asked < settings.parse_torch_version(self.since)
