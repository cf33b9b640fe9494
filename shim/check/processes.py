"""One run of the user's command, with the probe in each of its Pythons. No process outlives it."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import threading
import time
from collections import deque
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from shim.check import trace
from shim.check.trace import Error, Notes, Orders, Trace

_KEPT_LINES = 40
_GRACE = 3.0  # seconds between SIGTERM and SIGKILL


@dataclass
class Run:
    traces: list[Trace]  #: of the processes that called `initialize`, by rank
    status: int | None  #: None if it was stopped
    timed_out: bool
    output: str  #: the last lines
    notes: Notes

    @property
    def error(self) -> Error | None:
        return min(self.notes.errors, key=lambda error: error.time, default=None)

    @property
    def crashed(self) -> bool:
        return bool(self.status) or self.timed_out

    @property
    def trainers(self) -> list[Trace]:
        return [trace for trace in self.traces if trace.steps]


def spawn(command: list[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )


def _keep_tail(stream: IO[bytes], tail: deque[str]) -> None:
    with stream:
        for line in iter(lambda: stream.readline(4096), b""):
            tail.append(line.decode(errors="replace").rstrip().rpartition("\r")[2])  # progress bars redraw


def _signal_all(folder: Path, leader: int, number: int) -> None:
    groups = {leader, *(int(path.stem) for path in folder.glob(f"*{trace.GROUP}"))}
    for group in groups - {os.getpgrp()}:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


def _wait(process: subprocess.Popen[bytes], folder: Path, timeout: float) -> bool:
    """Until the command ends, or all of its training processes have had their steps. False if it is stuck."""
    progress, deadline = 0, time.monotonic() + timeout
    while process.poll() is None:
        paths = list(folder.glob(f"*{trace.TRACE}"))
        done = [path.with_suffix(trace.DONE).exists() for path in paths]
        if done and all(done):
            break
        if (written := sum(path.stat().st_size for path in paths)) != progress:
            progress, deadline = written, time.monotonic() + timeout
        elif any(done):  # the others only evaluate, or wait for that one
            deadline = min(deadline, time.monotonic() + 10 * _GRACE)
        if time.monotonic() > deadline:
            return any(done)
        time.sleep(0.02)
    return True


def run(command: list[str], environment: dict[str, str], orders: Orders, timeout: float) -> Run:
    """`timeout` is for the silence between two steps, and before the first."""
    folder = Path(orders.folder)
    folder.mkdir()
    (folder / "began").touch()
    process = spawn(command, {**environment, trace.VARIABLE: json.dumps(asdict(orders))})
    tail: deque[str] = deque(maxlen=_KEPT_LINES)
    reader = threading.Thread(target=_keep_tail, args=(process.stdout, tail), daemon=True)
    reader.start()
    try:
        in_time = _wait(process, folder, timeout)
        status = process.poll()
    finally:
        _signal_all(folder, process.pid, signal.SIGTERM)
        reader.join(_GRACE)  # the pipe closes with the last process that has it
        _signal_all(folder, process.pid, signal.SIGKILL)
        process.wait()
    traces, notes = [], Notes()
    for path in folder.glob(f"*{trace.TRACE}"):
        traces.append(Trace())
        trace.read(path, traces[-1])
        path.unlink()
    for path in folder.glob(f"*{trace.NOTES}"):
        trace.read(path, notes)
    return Run(sorted(traces, key=lambda each: each.process), status, not in_time, "\n".join(tail).strip(), notes)
