"""Turning the casts on and off for the process, and keeping them on the devices where models need them."""

from __future__ import annotations

import gc
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shim.core import patching
from shim.core.casts import hooks, mixed, operators, patches, registry, state
from shim.core.casts.wrappers import Function, around
from shim.core.policy import HALVES, OptionError
from shim.torch_private.autocast import uncompiled
from shim.torch_private.modules import CONVERT

_allow_banned = False
_models = WeakIdKeyDictionary()  # each living model that casts -> its low precision
_asked_for: set[str] = set()  # device types that have casts without a model


@patching.row("autocast's state", when="O1, O4", why="It is left on in the calling thread, with its weight cache off.")
def autocast(undo: ExitStack) -> None:
    undo.callback(state.switch_off)


@around
def _then_follow(original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    result = original(module, *args, **kwargs)
    if module in _models:
        follow(module, _models[module])
        _release_cpu()
    return result


@patching.row("`Module.to` and `Module.cuda`", when="O1, O4", why="The casts follow a model to its GPU.")
def moves(undo: ExitStack) -> None:
    patching.replace(undo, nn.Module, CONVERT, _then_follow)


_ROWS = (autocast, operators.rules, moves, *patches.ROWS, hooks.gradient_hooks, registry.replacements)


def enable(device_types: Iterable[str], dtype: torch.dtype, allow_banned: bool = False) -> None:
    """Turn the casts on for these device types too, from now on, in this thread.

    `allow_banned` holds until `disable`. A device type without autocast, such as "meta", is left out.
    """
    global _allow_banned
    if dtype not in HALVES:
        raise OptionError(f"The casts cannot use {dtype}. The choices are {', '.join(map(str, HALVES))}.")
    with patching.lock:
        if allow_banned > _allow_banned:
            _allow_banned = True
            operators.rules.undo()
            patches.refusals.undo()
        _set(state.halves | dict.fromkeys(filter(torch.amp.is_autocast_available, device_types), dtype))


def enable_without_model(device_type: str, allow_banned: bool) -> None:
    """Turn the casts on wherever the models may move. If they are on already, their low precision stays."""
    _asked_for.add(device_type)
    half = state.halves.get(device_type) or next(iter(state.halves.values()), torch.float16)
    enable([device_type], half, allow_banned)


def _set(halves: dict[str, torch.dtype]) -> None:
    if not halves:
        for row in reversed(_ROWS):
            row.undo()
        return
    if halves != state.halves:
        operators.rules.undo()
        state.halves = halves
    operators.rules.apply(halves, _allow_banned)
    for row in _ROWS:
        if row is not patches.refusals or not _allow_banned:
            row.apply()
    state.switch_on()


def add_model(model: nn.Module, dtype: torch.dtype) -> None:
    """Note that `model` needs casts to `dtype`, for as long as it lives."""
    with patching.lock:
        _models[model] = dtype


def remove_model(model: nn.Module) -> None:
    """Note that `model` needs no casts any more. If no other model does, they go off. Registrations are remembered."""
    if _models.pop(model, None) is None:
        return
    if _models:
        gc.collect()  # a dropped model may linger in a cycle
    with patching.lock:
        if _models:
            _release_cpu()
        else:
            _asked_for.clear()
            _set({})


@uncompiled
def follow(model: nn.Module, dtype: torch.dtype) -> None:
    """Extend the casts, if they are on, to the accelerator that `model` has been moved to since.

    Not to the CPU: a model that goes there for evaluation or export ran in float32 under Apex.
    """
    weight = next(model.parameters(), None) if state.halves else None
    if weight is not None and not weight.is_cpu and weight.device.type not in state.halves:
        enable([weight.device.type], dtype)


def _release_cpu() -> None:
    """Once every model has left the CPU, what runs there is other code, which Apex never cast."""
    with patching.lock:
        elsewhere = {device: half for device, half in state.halves.items() if device != "cpu"}
        could_go = elsewhere and "cpu" in state.halves and "cpu" not in _asked_for
        if could_go and not any(weight.is_cpu for model in list(_models) for weight in model.parameters()):
            _set(elsewhere)


def disable() -> None:
    """Take back every change that the casts made to torch, and forget every model and registration."""
    global _allow_banned
    with patching.lock:
        _set({})
        mixed.operands.undo()
        registry.clear()
        _models.clear()
        _asked_for.clear()
        _allow_banned = False
