"""Wrapping a function that others have a name for, reversibly."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

import torch.nn.functional as F

from shim.torch_private.autocast import forget_arguments, script_as

Function = Callable[..., Any]


def patch(undo: ExitStack, owner: Any, name: str, wrap: Callable[[Function], Function]) -> None:
    """Make `owner.name` behave as `wrap` of it, until `undo` closes."""
    original = getattr(owner, name)
    if owner is F and isinstance(original, FunctionType) and not original.__closure__:
        replace_body(undo, original, wrap)
        return
    stored = inspect.getattr_static(owner, name, None)
    wrapper = wrap(original)
    if isinstance(owner, ModuleType):  # where pickle will look for it
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    unbound = isinstance(owner, type) and (
        isinstance(stored, staticmethod | classmethod) or not hasattr(type(stored), "__get__")
    )
    inherited = hasattr(owner, "__dict__") and name not in vars(owner)
    setattr(owner, name, staticmethod(wrapper) if unbound else wrapper)
    if inherited:
        undo.callback(delattr, owner, name)
    else:
        undo.callback(setattr, owner, name, stored if isinstance(owner, type) else original)
    undo.callback(script_as(wrapper, original))


def _trampoline(*args: Any, _target: Function, **kwargs: Any) -> Any:
    return _target(*args, **kwargs)


def replace_body(undo: ExitStack, fn: FunctionType, wrap: Callable[[Function], Function]) -> None:
    """Change what `fn` does, and not which object it is.

    Pickle, TorchScript, the compiler and tensor subclasses all know these functions by identity, and models keep
    them in attributes: after `self.resize = F.interpolate`, a new object under that name would break `torch.save`.
    """
    body = FunctionType(fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__)
    functools.update_wrapper(body, fn)
    body.__kwdefaults__, body.__dict__ = fn.__kwdefaults__, vars(fn)
    changes = {
        "__kwdefaults__": {"_target": wrap(body)},
        "__code__": _trampoline.__code__.replace(co_name=fn.__name__),
        "__dict__": {**vars(fn), "__wrapped__": body},
    }
    forget_arguments(fn)
    undo.callback(forget_arguments, fn)
    for name, value in changes.items():
        undo.callback(setattr, fn, name, getattr(fn, name))
        setattr(fn, name, value)
