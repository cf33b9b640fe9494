"""Turning the casts on and off for the process, and the user's own rules."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from shim.core.casts import operators, patches, state
from shim.core.casts.wrappers import Kind, casting
from shim.core.policy import HALVES, OptionError
from shim.core.replacing import patch
from shim.torch_private.autocast import uncompiled

_lock = threading.RLock()
_undo = ExitStack()  # takes back every change to torch
_allow_banned = False
_functional: dict[str, Kind] = {}
_registered: dict[tuple[int, str], tuple[Any, Kind]] = {}


def enable(device_types: Iterable[str], dtype: torch.dtype, allow_banned: bool = False) -> None:
    """Turn the casts on for these device types too, from now on, in this thread.

    `allow_banned` holds until `disable`. A device type without autocast, such as "meta", is left out.
    """
    global _allow_banned
    if dtype not in HALVES:
        raise OptionError(f"The casts cannot use {dtype}. The choices are {', '.join(map(str, HALVES))}.")
    devices = [device for device in device_types if torch.amp.is_autocast_available(device)]
    with _lock:
        if any(state.halves.get(device) != dtype for device in devices) or allow_banned > _allow_banned:
            state.halves.update(dict.fromkeys(devices, dtype))
            _allow_banned |= allow_banned
            _reinstall()
        if state.halves:
            state.switch_on()


@uncompiled
def follow(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """Extend the casts, if they are on, to the accelerator that `model` has been moved to since.

    Not to the CPU: a model that goes there for evaluation or export ran in float32 under Apex.
    """
    weight = next(model.parameters(), None) if state.halves else None
    if weight is not None and not weight.is_cpu and weight.device.type not in state.halves:
        enable([weight.device.type], dtype)


def disable() -> None:
    """Put torch back as it was, and forget every registration."""
    global _allow_banned
    with _lock:
        _undo.close()
        _functional.clear()
        _registered.clear()
        _allow_banned = False
        state.switch_off()


def register(owner: Any, name: str, kind: Kind) -> None:
    """Have `owner.name` cast its arguments whenever the casts are on, whatever its built-in rule."""
    if not isinstance(name, str) or not callable(getattr(owner, name, None)):
        raise OptionError(f"No function named {name!r} in {owner!r}. Pass the module or class, then the name.")
    with ExitStack() as trial:
        try:
            patch(trial, owner, name, partial(casting, kind=kind))
        except (AttributeError, TypeError) as error:
            raise OptionError(
                f"{name!r} of {owner!r} cannot be replaced. Wrap it in amp.{kind}_function and call that."
            ) from error
    with _lock:
        _registered[id(owner), name] = (owner, kind)
        _reinstall()


def set_functional_rules(rules: Mapping[str, Kind]) -> None:
    """Replace the set of `torch.nn.functional` names that depart from their built-in rule. `register` outranks it."""
    with _lock:
        if rules != _functional:
            _functional.clear()
            _functional.update(rules)
            _reinstall()


def _is_operation(owner: Any, name: str) -> bool:
    """Whether all its tensors are arguments, as in torch's functions. A layer's method also has weights to cast."""
    function = getattr(owner, name)
    is_method = isinstance(owner, type) or inspect.ismethod(function)
    home = (getattr(function, "__module__", None) or "").partition(".")[0]
    return owner is torch.Tensor or (home == "torch" and not is_method)


def _reinstall() -> None:
    _undo.close()
    if not state.halves:
        return
    for device, half in state.halves.items():
        _undo.callback(operators.install(device, half, _allow_banned))
    patches.install(_undo, _allow_banned)
    own = {(id(F), name): (F, kind) for name, kind in _functional.items()} | _registered
    for (_, name), (owner, kind) in own.items():
        patch(_undo, owner, name, partial(casting, kind=kind, final=_is_operation(owner, name)))
