"""Where the casts are on: for which device types in the process, and whether right now in this thread.

The thread's half of this is autocast's own state, so `torch.autocast` blocks and checkpointing see and steer it.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from shim.torch_private import versions
from shim.torch_private.autocast import inside_backward, uncompiled

#: For each device type: whether it casts, and to which dtype.
Setting = list[tuple[str, bool, torch.dtype]]

#: The device types that cast, each with its low precision. Replaced, never changed, since threads share it.
halves: dict[str, torch.dtype] = {}


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.before: dict[str, tuple[bool, torch.dtype]] = {}  # autocast as `switch_on` found it
        self.cache_before = True
        self.deferred = False  # `switch_on` came inside a scope


_thread = _Thread()


def active() -> bool:
    """Whether the casts are on for any device type, suspended or not."""
    return bool(halves)


def applies_to(tensor: Tensor) -> bool:
    """Whether the casts are on in this thread for this tensor's device."""
    device = tensor.device.type
    return device in halves and torch.is_autocast_enabled(device)


def switch_on() -> None:
    """Leave autocast on in this thread. Its weight cache stays off, since nothing would ever clear it."""
    _thread.deferred = bool(_thread.scopes)
    if _thread.deferred:
        return
    if not _thread.before:
        _thread.cache_before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    _give_back(_thread.before.keys() - halves.keys())
    for device, half in halves.items():
        _thread.before.setdefault(device, (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)))
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, half)


def switch_off() -> None:
    """Forget every device type, and put this thread's autocast back as `switch_on` found it."""
    global halves
    halves = {}
    if _thread.before:
        torch.set_autocast_cache_enabled(_thread.cache_before)
    _give_back(set(_thread.before))
    _thread.deferred = False


def _give_back(devices: set[str]) -> None:
    for device in devices:
        enabled, dtype = _thread.before.pop(device)
        torch.set_autocast_enabled(device, enabled)
        torch.set_autocast_dtype(device, dtype)


@uncompiled
def current() -> Setting:
    return [(device, torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in halves]


def _apply(setting: Setting, cache: bool) -> None:
    for device, enabled, dtype in setting:
        if device in halves:  # `switch_off` may have come since the setting was taken
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
            torch.set_autocast_cache_enabled(cache)


class Scope:
    """A block with `setting` in force, or with the casts off. A few times cheaper than `torch.autocast`."""

    __slots__ = ("cache", "cache_outside", "outside", "setting")

    @uncompiled
    def __init__(self, setting: Setting | None = None, cache: bool = False) -> None:
        self.setting = setting
        self.cache = cache and versions.AUTOCAST_CACHE_IS_SAFE

    @uncompiled
    def __enter__(self) -> None:
        _thread.scopes.append(self)
        self.outside = current()
        if self.outside:
            self.cache_outside = torch.is_autocast_cache_enabled()
            torch.autocast_increment_nesting()
            if self.setting is None:
                for device in halves:
                    torch.set_autocast_enabled(device, False)
            else:
                _apply(self.setting, self.cache)

    @uncompiled
    def __exit__(self, *exception: object) -> None:
        thread = _thread
        thread.scopes.remove(self)
        if self.outside:
            torch.autocast_decrement_nesting()
            torch.clear_autocast_cache()  # also in a nested scope: it may have been an optimizer's step
            _apply(self.outside, self.cache_outside)
        if thread.deferred:
            switch_on()


def _traceable(setting: Setting) -> AbstractContextManager[Any]:
    """`setting` as `torch.autocast` blocks, which `torch.compile` and `torch.export` can record."""
    if len(setting) > 1:
        return _both(_traceable(setting[:1]), _traceable(setting[1:]))
    if setting:
        device, enabled, dtype = setting[0]
        return torch.autocast(device, dtype, enabled)
    return nullcontext()


@contextmanager
def _both(outer: AbstractContextManager[Any], inner: AbstractContextManager[Any]) -> Iterator[None]:
    with outer, inner:
        yield


@uncompiled
def suspended() -> AbstractContextManager[None]:
    """A block in which this thread's casts are off."""
    if torch.compiler.is_compiling():
        return _traceable([(device, False, half) for device, half in halves.items()])
    return Scope()


@contextmanager
def resumed() -> Iterator[None]:
    """A block in which the innermost `suspended()` is undone."""
    scope = next((scope for scope in reversed(_thread.scopes) if scope.setting is None), None)
    if scope is None:
        yield
        return
    place = _thread.scopes.index(scope)
    scope.__exit__()
    try:
        yield
    finally:
        scope.__enter__()
        _thread.scopes.insert(place, _thread.scopes.pop())


def is_off_by_autocast() -> bool:
    """Whether a `torch.autocast(enabled=False)` of the script's own holds the casts off, outside every model."""
    if _thread.scopes or not _thread.before or any(map(torch.is_autocast_enabled, halves)):
        return False
    return bool(halves) and _is_enclosed() and not inside_backward()  # where checkpointing restores a setting


def _is_enclosed() -> bool:
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    return depth > 1


@uncompiled
def for_model(half: torch.dtype) -> AbstractContextManager[None]:
    """The block for the forward of a model that casts to `half`, in any thread.

    What an enclosing `suspended()` or `torch.autocast` has chosen stands. Otherwise the casts come on, with the
    weight cache, so that a loop over one weight keeps one half copy for backward and not one a turn.
    """
    compiling = torch.compiler.is_compiling()
    # Autocast's depth can't be read while compiling.
    enclosed = len(_thread.scopes) + len(_thread.before) > 0 if compiling else _is_enclosed()
    setting = [
        (device, enabled, half if dtype == halves[device] else dtype) if enclosed else (device, True, half)
        for device, enabled, dtype in current()
    ]
    if compiling:
        return _traceable(setting)
    return Scope(setting, torch.is_autocast_cache_enabled() if enclosed else not torch.jit.is_tracing())
