"""Apex's line for each skipped step."""

from __future__ import annotations

import atexit
import contextlib
import struct

from shim.core import events, session
from shim.kernels.settings import RING_SIZE, Slot


class SkipMessages(events.Listener):
    def skips_seen(self, earlier: list[int], now: list[int]) -> None:
        if not session.current.verbosity:
            return
        told, skipped = earlier[Slot.SKIPPED], now[Slot.SKIPPED]
        if skipped - told > RING_SIZE:
            print(f"Gradient overflow.  Skipped {skipped - told - RING_SIZE} steps before these:")
        for skip in range(max(told, skipped - RING_SIZE), skipped):
            at = Slot.RING + 2 * (skip % RING_SIZE)
            (scale,) = struct.unpack("f", struct.pack("i", now[at + 1]))
            print(f"Gradient overflow.  Skipping step, loss scaler {now[at]} reducing loss scale to {scale}")


@atexit.register
def _report_last_skips() -> None:
    for record in session.current.records:
        with contextlib.suppress(RuntimeError):  # a GPU that has failed has already said so
            record.skips.read()
