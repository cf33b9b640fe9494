"""A list of objects that keeps none alive, and that threads can share."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


class WeakList(Generic[Item]):
    """Oldest first. Unlike a WeakSet, one thread may add to it while another goes through it."""

    def __init__(self) -> None:
        self._references: tuple[weakref.ref[Item], ...] = ()
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Item]:
        return iter([item for reference in self._references if (item := reference()) is not None])

    def __contains__(self, item: object) -> bool:
        return any(other is item for other in self)

    def add(self, item: Item) -> None:
        with self._lock:
            if item not in self:
                self._references = tuple(map(weakref.ref, (*self, item)))

    def discard(self, item: Item) -> None:
        with self._lock:
            self._references = tuple(weakref.ref(other) for other in self if other is not item)
