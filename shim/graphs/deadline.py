"""Stopping work that takes too long. A signal would serve only the main thread, and take the script's alarm away."""

from __future__ import annotations

import ctypes
import sys
import threading
import traceback
from collections.abc import Callable

_TIME_TO_UNWIND = 2.0  # seconds


class OutOfTime(BaseException):
    """Not an `Exception`, which the compiler would catch in places."""


def run_within(seconds: float, work: Callable[[], None]) -> None:
    """Raises `OutOfTime` inside `work`, and again if that is lost, as it is in a finalizer."""
    thread, over = threading.get_ident(), threading.Event()

    def stoppable() -> None:
        work()

    def is_working() -> bool:
        frames = traceback.walk_stack(sys._current_frames()[thread])
        return any(frame.f_code is stoppable.__code__ for frame, _ in frames)

    def watch() -> None:
        wait = seconds
        while not over.wait(wait):
            if is_working():
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(OutOfTime))
            wait = _TIME_TO_UNWIND

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        stoppable()
    finally:
        over.set()
        watcher.join()
