"""The `forward` of a prepared model: inputs cast on entry, outputs on exit, and the right casts in between.

It is an attribute of the instance, so the model keeps its class. Unlike a closure it follows the model into
deep copies, pickles and DataParallel replicas, and makes no reference cycle that would delay freeing the weights.
"""

from __future__ import annotations

import contextlib
import gc
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from types import MethodType
from typing import Any

import torch
from torch import nn

from shim.core import casts, events, session
from shim.core.casts import mixed
from shim.core.model import state_dict as checkpoints
from shim.core.nested.walk import cast_floats
from shim.core.policy import HALVES
from shim.torch_private.modules import REPLICATE, floats

_RECORD = "_shim_forward"  # stays when another library wraps `forward` in its turn
_ATTRIBUTES = ("forward", _RECORD, REPLICATE, "__prepare_scriptable__")
_DESCRIPTION = ("__name__", "__qualname__", "__code__", "__defaults__", "__kwdefaults__", "__annotations__")
_CASTS_ARE_OFF = (
    "This model runs in float32, because torch.autocast(enabled=False) around it turns amp's casts off too. Apex "
    "ignored such a block. For mixed precision, put contextlib.nullcontext() in its place; for float32 without "
    "this warning, amp.disable_casts()."
)


@dataclass(frozen=True)
class Kept:
    """What the forward of a model with float32 parts must know of them."""

    is_whole: bool  #: the model itself is one
    parameters: tuple[str, ...]  #: code outside their modules may use these, as attention does its `out_proj.weight`
    buffers: tuple[str, ...]


@dataclass(frozen=True)
class Settings:
    """The part of a policy that a model keeps."""

    dtype: torch.dtype | None  #: of the weights and inputs; None leaves them alone
    keep_batchnorm: bool
    half: torch.dtype | None  #: the low precision of the casts; None runs without them
    output_dtype: torch.dtype | None
    kept: Kept | None = field(default=None, compare=False)
    is_border: bool = False  #: of no model, but of a layer in one that has float32 parts


_UNTOUCHED = Settings(None, False, None, None, is_border=True)
_mixing: weakref.WeakSet[Forward] = weakref.WeakSet()  # of the models in which half meets float32


class Forward:
    """Stands in for `module.forward`. `previous` is the instance's own earlier `forward`, if it had one."""

    def __init__(self, module: nn.Module, settings: Settings, previous: Callable[..., Any] | None) -> None:
        # A bound method keeps its module alive, as in `copy.deepcopy(model).forward(x)`. To do as much without a
        # lasting cycle, hold the module's attributes, and leave them when the module goes.
        attributes = self.attributes = vars(module)
        self.owner = weakref.ref(module, partial(_detach, attributes, _ATTRIBUTES))
        self.module_type = type(module)
        self.previous = previous
        self.warned = False
        #: If set, `runner(self, args, kwargs)` takes each call, and reaches the model through `run`. Never pickled.
        self.runner: Callable[..., Any] | None = None
        if settings.half is not None:
            casts.add_model(module, settings.half)
        self.use(settings)

    def use(self, settings: Settings) -> None:
        self.settings, self.has_run = settings, False
        if settings.kept is not None:
            _mixing.add(self)
            mixed.operands.apply()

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
        if self.settings.dtype in HALVES and not self.settings.is_border and not torch.compiler.is_compiling():
            _sync_with_masters()
        return self.run(*args, **kwargs) if self.runner is None else self.runner(self, args, kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        settings, module = self.settings, self.__self__
        if settings.is_border and settings.dtype is None:  # see `unwrap`
            return self.__wrapped__(*args, **kwargs)
        kept = settings.kept
        if kept is not None and not torch.compiler.is_compiling():
            self._get_ready_to_mix(kept)
        if settings.dtype is not None:
            # A float32 part may need the inputs' digits, so there the first half layer does the rounding.
            dtype = torch.float32 if kept is not None else _weights_dtype(module, settings.dtype)
            args, kwargs = cast_floats((args, kwargs), dtype)
        if settings.half is not None and not torch.compiler.is_compiling():
            casts.follow(module, settings.half)
            if not self.warned and casts.is_off_by_autocast():
                self.warned = True
                events.warn_at_caller(_CASTS_ARE_OFF)
        half = None if kept is not None and kept.is_whole else settings.half
        with casts.suspended() if half is None else casts.for_model(half):
            if self.previous is None:
                output = type(module).forward(module, *args, **kwargs)
            else:
                output = self.previous(*args, **kwargs)
        return output if settings.output_dtype is None else cast_floats(output, settings.output_dtype)

    def _get_ready_to_mix(self, kept: Kept) -> None:
        """Not just once: a copy has new parameters, a move makes new buffers, and `_deactivate` undoes the rules."""
        if not mixed.operands.is_applied:
            mixed.operands.apply()
        names, self.has_run = kept.buffers if self.has_run else kept.buffers + kept.parameters, True
        for name in names:
            with contextlib.suppress(AttributeError):  # the script has taken it out
                tensor = attrgetter(name)(self.__self__)
                if tensor.dtype is torch.float32:
                    mixed.mark(tensor)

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


def _sync_with_masters() -> None:
    for record in session.current.records_of_thread():
        record.sync.before_forward()


def _weights_dtype(module: nn.Module, dtype: torch.dtype) -> torch.dtype:
    """`dtype`, unless the script has since converted all that was cast to it, as `deepcopy(model).float()` does."""
    if dtype not in HALVES:
        return dtype
    for weight in module.parameters():
        if weight.dtype is dtype:
            return dtype
    now = [tensor.dtype for part in module.modules() if checkpoints.has_hooks(part) for _, tensor in floats(part)]
    return now[0] if now and dtype not in now else dtype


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
    unwrap(module)  # it may have been a border
    scripted = isinstance(module, torch.jit.ScriptModule)
    previous = getattr(module, "forward", None) if scripted else vars(module).get("forward")
    _attach(module, settings, previous)


def add_border(module: nn.Module, dtype: torch.dtype) -> None:
    """Have a layer cast its inputs to `dtype` and run without casts, unless it is a prepared model itself."""
    if _RECORD not in vars(module):
        wrap(module, Settings(dtype, False, None, None, is_border=True))


def unwrap(module: nn.Module) -> None:
    """Give the module its earlier `forward` back. Under another library's wrapper, ours stays and does nothing."""
    attributes = vars(module)
    if _RECORD not in attributes:
        return
    record: Forward = attributes[_RECORD]
    record.settings, record.runner = _UNTOUCHED, None
    record.owner = weakref.ref(module)
    _mixing.discard(record)
    on_top = attributes.get("forward")
    _detach(attributes, _ATTRIBUTES, None)
    if (remaining := record.previous if on_top is record else on_top) is not None:
        attributes["forward"] = remaining


def release_mixed_operands() -> None:
    """Take the rules for mixed operands out of torch, if no model needs them."""
    if _mixing:
        gc.collect()  # a dropped model may linger in a cycle
    if not _mixing:
        mixed.operands.undo()


def settings_of(module: nn.Module) -> Settings | None:
    """What `module` was prepared with, if it was."""
    record = forward_of(module)
    return None if record is None else record.settings


def forward_of(module: nn.Module) -> Forward | None:
    """What stands in for `module.forward`, if it was prepared."""
    record = vars(module).get(_RECORD)
    return None if record is None or record.settings.is_border else record
