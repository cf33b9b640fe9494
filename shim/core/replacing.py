"""Replacing a function that others have a name for, so that they don't notice and it can be taken back."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType
from typing import Any

from shim.torch_private import versions
from shim.torch_private.autocast import forget_arguments
from shim.torch_private.script import script_as

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


@dataclass(eq=False)
class _Layer:
    """One replacement. Others may lie on top of it: ours, or another library's."""

    is_on_top: Callable[[], bool]
    put_back: Callable[[], None]
    retired: bool = False


_layers: dict[tuple[int, str], list[_Layer]] = {}  # by owner and attribute, oldest first


def _add_layer(undo: ExitStack, owner: Any, name: str, layer: _Layer) -> None:
    key = id(owner), name
    _layers.setdefault(key, []).append(layer)

    @undo.callback
    def retire() -> None:
        layer.retired = True
        while found := next((each for each in _layers[key] if each.retired and each.is_on_top()), None):
            _layers[key].remove(found)
            found.put_back()
        if not _layers[key]:
            del _layers[key]


def _until_undone(undo: ExitStack, original: Function, wrap: Wrap) -> Function:
    """`wrap(original)` until `undo` closes. Whoever still holds it then gets the original's behaviour."""
    behaviour = wrap(original)

    @versions.keep_when_compiled
    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return behaviour(*args, **kwargs)

    @undo.callback
    def step_aside() -> None:
        nonlocal behaviour
        behaviour = original

    return replacement


class _BuiltinStandIn:
    """Takes the place of one of torch's C functions, and is equal to it.

    Tensor subclasses and the compiler look functions up in tables, which may be made before or after the replacement.
    """

    __wrapped__: Function

    def __init__(self, original: Function, replacement: Function, path: str) -> None:
        functools.update_wrapper(self, original)
        self._replacement, self._path = replacement, path

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Function:
        is_method = instance is not None and hasattr(type(self.__wrapped__), "__get__")
        return MethodType(self, instance) if is_method else self

    def __eq__(self, other: object) -> bool:
        return other is self or self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self._path,)


def _is_torchs(owner: Any) -> bool:
    home = owner.__name__ if isinstance(owner, ModuleType) else owner.__module__ if isinstance(owner, type) else ""
    return home.partition(".")[0] == "torch"


def _is_plain_function_of_torch(fn: Function) -> bool:
    return isinstance(fn, FunctionType) and not fn.__closure__ and fn.__globals__["__name__"].startswith("torch.")


def replace(undo: ExitStack, owner: Any, name: str, wrap: Wrap) -> None:
    """Make `owner.name` behave as `wrap` of it, until `undo` closes."""
    original = getattr(owner, name)
    is_module = isinstance(owner, ModuleType)
    inherited = hasattr(owner, "__dict__") and name not in vars(owner)
    if _is_torchs(owner) and not inherited and _is_plain_function_of_torch(original):
        replace_body(undo, original, wrap)
        return

    replacement: Any = _until_undone(undo, original, wrap)
    prefix = "" if is_module else f"{getattr(owner, '__qualname__', '')}."
    home = owner.__name__ if is_module else getattr(owner, "__module__", None)
    if _is_torchs(owner) and not isinstance(original, FunctionType | MethodType):
        replacement = _BuiltinStandIn(original, replacement, f"{home}:{prefix}{name}")
    if is_module or isinstance(owner, type):  # where pickle and `torch.fx` will look for it
        replacement.__module__, replacement.__qualname__, replacement.__name__ = home, prefix + name, name
    undo.callback(script_as(replacement, original))

    stored = inspect.getattr_static(owner, name, None) if isinstance(owner, type) else original
    takes_self = not isinstance(stored, staticmethod | classmethod) and hasattr(type(stored), "__get__")
    shown = staticmethod(replacement) if isinstance(owner, type) and not takes_self else replacement
    setattr(owner, name, shown)
    put_back = functools.partial(delattr, owner, name) if inherited else functools.partial(setattr, owner, name, stored)
    _add_layer(undo, owner, name, _Layer(lambda: inspect.getattr_static(owner, name, None) is shown, put_back))


def _trampoline(*args: Any, _target: Function, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


def replace_body(undo: ExitStack, fn: FunctionType, wrap: Wrap) -> None:
    """Change what `fn` does, and not which object it is, until `undo` closes.

    Pickle, TorchScript, the compiler and tensor subclasses all know these functions by identity, and models keep
    them in attributes: after `self.resize = F.interpolate`, a new object under that name would break `torch.save`.
    """
    body = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__)
    functools.update_wrapper(body, fn)
    body.__kwdefaults__, body.__dict__ = fn.__kwdefaults__, vars(fn)
    code = _trampoline.__code__.replace(co_name=fn.__name__)
    changes = {
        "__kwdefaults__": {"_target": _until_undone(undo, body, wrap)},
        "__code__": code,
        "__dict__": {**vars(fn), "__wrapped__": body},
    }
    before = {name: getattr(fn, name) for name in changes}

    def assign(values: dict[str, Any]) -> None:
        forget_arguments(fn)
        for name, value in values.items():
            setattr(fn, name, value)

    assign(changes)
    _add_layer(undo, fn, "__code__", _Layer(lambda: fn.__code__ is code, lambda: assign(before)))
