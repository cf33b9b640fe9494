"""The check's part inside the script. Every Python process of a run calls `start` before the script's first line."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from types import TracebackType
from typing import Any, NoReturn

from torch.optim.optimizer import register_optimizer_step_post_hook

import shim
from shim.check import trace
from shim.check.probe import seeds
from shim.check.probe.census import is_scripts
from shim.check.probe.files import FileWatcher
from shim.check.probe.recorder import Recorder
from shim.check.probe.touches import Toucher
from shim.check.trace import Line
from shim.core import events
from shim.legacy.hints import hint_for

_PLAIN_STEPS = 200  # after which a script is taken never to step an initialized optimizer


class Channel:
    """This process's files. It asks for its id every time, since it may have been forked."""

    def __init__(self, orders: trace.Orders) -> None:
        self._orders = orders

    def _path(self, suffix: str) -> Path:
        return Path(self._orders.folder, f"{os.getpid()}{suffix}")

    def write(self, name: str, value: object) -> None:
        if not (path := self._path(trace.TRACE)).exists():
            trace.write(path, "process", seeds.process_name())
            Path(self._orders.folder, f"{os.getpgrp()}{trace.GROUP}").touch()
        trace.write(path, name, value)

    def note(self, name: str, value: object) -> None:
        with contextlib.suppress(OSError):  # a process that has left its group may outlive the folder
            trace.write(self._path(trace.NOTES), name, value)

    def watch_for_errors(self) -> None:
        """A launcher's own traceback comes last in the output, and buries the script's."""
        show = sys.excepthook

        def note(kind: type[BaseException], error: BaseException, stack: TracebackType | None) -> None:
            lines = [Line(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(stack) if is_scripts(frame)]
            message = "".join(traceback.format_exception_only(error)).strip()
            self.note("errors", trace.Error(time.time(), message, lines[-1] if lines else None, hint_for(error)))
            show(kind, error, stack)

        sys.excepthook = note

    def finish(self) -> NoReturn:
        """Wait to be ended with the other ranks. An exception could be caught, and would run the script's `finally`."""
        with contextlib.suppress(ValueError):  # in a thread
            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # or the script may save a checkpoint, or requeue itself
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self.write("process", seeds.process_name())
        self._path(trace.DONE).touch()
        with contextlib.suppress(ProcessLookupError):
            while True:
                os.kill(self._orders.checker, 0)
                time.sleep(0.2)
        os.killpg(0, signal.SIGKILL)  # the check itself was killed
        raise SystemExit


@functools.cache
def start() -> None:
    orders = trace.Orders(**json.loads(os.environ[trace.VARIABLE]))
    channel = Channel(orders)
    recorder = Recorder(orders, channel.write, channel.finish)
    Path(orders.folder, f"{os.getpgrp()}{trace.GROUP}").touch()  # torchrun gives each rank a group of its own
    seeds.fix(orders.seed, Path(orders.folder).parent)
    FileWatcher(orders, lambda: recorder.has_stepped, channel.note).start()
    channel.watch_for_errors()
    if orders.suspects:
        events.add(Toucher(orders.suspects, recorder.look, channel.write))
    events.add(recorder)
    shim.capture = lambda step, *args, **kwargs: step  # type: ignore[assignment]  # a replayed step tells no listener
    if os.environ.get("SHIM_FAST") == "1":
        from torch._inductor import config

        config.fallback_random = True  # eager's dropout masks

    plain_steps = itertools.count(1)

    def count_plain_step(*details: Any) -> None:
        if not recorder.has_stepped and next(plain_steps) >= max(_PLAIN_STEPS, orders.steps):
            channel.finish()

    register_optimizer_step_post_hook(count_plain_step)
