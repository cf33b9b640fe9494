"""What `--fast` tells the user: progress while it prepares, and then one line."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator

_log = logging.getLogger("shim.fast")  # at DEBUG level, every measurement and every refusal
_FIRST_NOTICE, _NEXT_NOTICES = 2.0, 20.0  # seconds


def say(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"shim --fast: {text}", file=sys.stderr, flush=True)


def first_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:160]}"


class Report:
    """The messages about one kind of model."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._said: set[str] = set()

    @contextlib.contextmanager
    def stage(self, doing: str) -> Iterator[None]:
        """A block that says what it is doing, if it takes long enough to wonder."""
        start, over = time.monotonic(), threading.Event()

        def tick() -> None:
            wait = _FIRST_NOTICE
            while not over.wait(wait):
                say(f"{self.name}: {doing} ({time.monotonic() - start:.0f} s)")
                wait = _NEXT_NOTICES

        threading.Thread(target=tick, daemon=True).start()
        try:
            yield
        finally:
            over.set()
            self.detail(f"{doing} took {time.monotonic() - start:.2f} s")

    def detail(self, text: str) -> None:
        _log.debug("%s: %s", self.name, text, exc_info=sys.exc_info()[0] is not None)

    def runs_eagerly(self, reason: str, subject: str = "") -> None:
        self._say_once(reason, f"{subject}{self.name} runs eagerly, because {reason}.")

    def was_disturbed(self) -> None:
        text = f"{self.name} was timed on a busy GPU, so a slower way may win. The next run chooses afresh."
        self._say_once(text, text)

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            say(text)

    def chose(self, ways: str, seconds: float, eager_seconds: float, spent: float, remarks: list[str]) -> None:
        calls = spent / (eager_seconds - seconds)
        say(
            f"{self.name} runs with {ways}: {eager_seconds / seconds:.1f} times as fast ({seconds * 1e3:.1f} ms a "
            f"pass, from {eager_seconds * 1e3:.1f}). Preparing took {spent:.0f} s, which {calls:,.0f} passes repay."
            + "".join(f" {remark[0].upper()}{remark[1:]}." for remark in remarks)
        )
