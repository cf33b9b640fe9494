"""The `forward` of a prepared model: inputs cast on entry, outputs on exit, and the right casts in between.

It is an attribute of the instance, so the model keeps its class. Unlike a closure it follows the model into
deep copies, pickles and DataParallel replicas, and makes no reference cycle that would delay freeing the weights.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import nn

from shim.core import alarms, casts
from shim.core.containers import cast_floats
from shim.torch_private.modules import REPLICATE

_RECORD = "_shim_forward"  # stays when another library wraps `forward` in its turn
_ATTRIBUTES = ("forward", _RECORD, REPLICATE, "__prepare_scriptable__")
_DESCRIPTION = ("__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__")


@dataclass(frozen=True)
class Settings:
    """The part of a policy that a model keeps."""

    dtype: torch.dtype | None  #: of the weights and inputs; None leaves them alone
    keep_batchnorm: bool
    half: torch.dtype | None  #: the low precision of the casts; None runs without them
    output_dtype: torch.dtype | None


class Forward:
    """Stands in for `module.forward`. `previous` is the instance's own earlier `forward`, if it had one."""

    def __init__(self, module: nn.Module, settings: Settings, previous: Callable[..., Any] | None) -> None:
        # A bound method keeps its module alive, as in `copy.deepcopy(model).forward(x)`. To do as much without a
        # lasting cycle, hold the module's attributes, and leave them when the module goes.
        attributes = self.attributes = vars(module)
        self.owner = weakref.ref(module, partial(_detach, attributes, _ATTRIBUTES))
        self.module_type = type(module)
        self.settings = settings
        self.previous = previous
        self.warned = False

    @property
    def __self__(self) -> nn.Module:
        module = self.owner()
        if module is None:
            module = self.module_type.__new__(self.module_type)
            module.__dict__ = self.attributes
        return module

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own forward, which `inspect.signature` describes."""
        if self.previous is not None:
            return self.previous
        module = self.__self__
        return inspect.getattr_static(type(module), "forward").__get__(module, type(module))

    def __getattr__(self, name: str) -> Any:
        if name in _DESCRIPTION:
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.__self__, self.settings, self.previous)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        settings, module = self.settings, self.__self__
        if settings.dtype is not None:
            args, kwargs = cast_floats((args, kwargs), settings.dtype)
        if settings.half is not None and not torch.compiler.is_compiling():
            casts.follow(module, settings.half)
            if not self.warned and casts.is_off_by_autocast():
                self.warned = True
                alarms.casts_are_off()
        with casts.suspended() if settings.half is None else casts.for_model(settings.half):
            if self.previous is None:
                output = type(module).forward(module, *args, **kwargs)
            else:
                output = self.previous(*args, **kwargs)
        return output if settings.output_dtype is None else cast_floats(output, settings.output_dtype)

    def replicate(self) -> nn.Module:
        """A DataParallel replica of the module, with a forward of its own."""
        module, previous = self.__self__, self.previous
        replica = getattr(type(module), REPLICATE)(module)
        if isinstance(replica, torch.jit.ScriptModule):
            previous = replica.forward
        elif isinstance(previous, MethodType) and previous.__self__ is module:
            previous = MethodType(previous.__func__, replica)
        _attach(replica, self.settings, previous)
        return replica


def _refuse_script() -> None:
    raise RuntimeError(
        "torch.jit.script cannot compile the casts that amp.initialize put around this model's forward. Script the "
        "model first and pass the result to amp.initialize, or use torch.jit.trace, torch.export or torch.compile."
    )


def _attach(module: nn.Module, settings: Settings, previous: Callable[..., Any] | None) -> None:
    forward = Forward(module, settings, previous)
    vars(module).update(zip(_ATTRIBUTES, (forward, forward, forward.replicate, _refuse_script), strict=True))


def _detach(attributes: dict[str, Any], names: tuple[str, ...], _: object) -> None:
    """Uses no global, since it may run while Python shuts down."""
    for name in names:
        attributes.pop(name, None)


def wrap(module: nn.Module, settings: Settings) -> None:
    scripted = isinstance(module, torch.jit.ScriptModule)
    previous = getattr(module, "forward", None) if scripted else vars(module).get("forward")
    _attach(module, settings, previous)


def settings_of(module: nn.Module) -> Settings | None:
    """What `module` was prepared with, if it was."""
    record = vars(module).get(_RECORD)
    return None if record is None else record.settings
