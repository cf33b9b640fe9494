"""The time that preparing has cost and saved, which decides whether more may be spent."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

_SHARE_OF_RUN = 0.05


class Budget:
    """Beyond its first few traces, a model may spend what it has saved and a twentieth of the run's time.

    That is the whole defence against a storm of traces or captures, whatever keeps changing.
    """

    def __init__(self) -> None:
        self.spent = self.saved = 0.0
        self.is_spending = False
        self._start = time.monotonic()

    def allows(self, advance: float = 0.0) -> bool:
        return self.spent <= self.saved + advance + _SHARE_OF_RUN * (time.monotonic() - self._start)

    @contextlib.contextmanager
    def spending(self) -> Iterator[None]:
        start, self.is_spending = time.monotonic(), True
        try:
            yield
        finally:
            self.spent, self.is_spending = self.spent + time.monotonic() - start, False
