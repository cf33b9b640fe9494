"""What a step leaves behind while it is captured as a CUDA graph, so that its replays can follow the optimizers."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

_ROOM = 1 << 16  # numbers: the settings of several thousand parameter groups


def _live(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_cpu


class Recording:
    """The optimizers that a captured step uses, and a place on the device for their settings."""

    def __init__(self, device: torch.device) -> None:
        # Allocated ahead of the capture: the graph's own memory is overwritten by every replay.
        self._settings = torch.zeros(_ROOM, dtype=torch.float32, device=device)
        self._readers: list[Callable[[], Sequence[Any]]] = []
        self._uploaded: list[float] = []
        self._used = 0
        self.optimizers: dict[int, Any] = {}
        self.stepped: set[int] = set()  #: ids of the optimizers that took a step
        self.live: set[int] = set()  #: ids of those whose settings are read from here

    def reserve(self, read: Callable[[], Sequence[Any]], size: int) -> Tensor:
        if self._used + size > _ROOM:
            raise RuntimeError("This step has too many parameter groups to be captured. Merge groups that are alike.")
        self._readers.append(read)
        self._used += size
        return self._settings[self._used - size : self._used]

    def upload(self) -> None:
        """Send the optimizers' present settings to the device, if they have changed."""
        values = [0.0 if _live(value) else float(value) for read in self._readers for value in read()]
        if values != self._uploaded:
            staged = torch.tensor(values, dtype=torch.float32, device="cpu")
            staged = staged.pin_memory() if self._settings.is_cuda else staged
            self._settings[: self._used].copy_(staged, non_blocking=True)
            self._uploaded = values


class _Thread(threading.local):
    recording: Recording | None = None


_thread = _Thread()
_pinned: weakref.WeakKeyDictionary[Any, list[Tensor]] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def into(recording: Recording) -> Iterator[None]:
    _thread.recording = recording
    try:
        yield
    finally:
        _thread.recording = None


def note(optimizer: Any, stepped: bool = False, live: bool = False) -> None:
    if _thread.recording is not None:
        _thread.recording.optimizers[id(optimizer)] = optimizer
        if stepped:
            _thread.recording.stepped.add(id(optimizer))
        if live:
            _thread.recording.live.add(id(optimizer))


def pin(owner: Any, tensors: list[Tensor]) -> None:
    """Keep older tensors alive that the graph may zero or add to: while the recording lives, or else `owner`."""
    _pinned.setdefault(_thread.recording or owner, []).extend(tensors)


def settings(read: Callable[[], Any], device: torch.device) -> Any:
    """A kernel's settings: by value where that will do, as a device tensor where they may change without the host."""
    values = read()
    slot = None if _thread.recording is None else _thread.recording.reserve(read, len(values))
    if not any(map(_live, values)):
        return values if slot is None else slot
    rest = [torch.full((), 0.0 if _live(v) else float(v), device=device) for v in values] if slot is None else slot
    parts = [value if _live(value) else other for value, other in zip(values, rest, strict=True)]
    return torch.stack([part.to(device, torch.float32).reshape(()) for part in parts])
