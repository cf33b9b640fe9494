"""One optimizer's skips: the mark that the kernels obey, the counts, and the messages."""

from __future__ import annotations

import atexit
import contextlib
import struct
import weakref

import torch
from torch import Tensor

from shim import kernels
from shim.core import recording, session
from shim.kernels.settings import LEDGER_SIZE, RING_SIZE, Slot

_LOOK_EVERY = 4  # steps between background copies from a GPU
_background: weakref.WeakSet[Ledger] = weakref.WeakSet()


def free_to_read(device: torch.device) -> bool:
    """Whether the host may decide on a skip itself. On a GPU that would mean waiting."""
    return device.type != "cuda"


class Ledger:
    def __init__(self, device: torch.device) -> None:
        self.slots = torch.zeros(LEDGER_SIZE, dtype=torch.int32, device=device)
        self.mark: Tensor = self.slots[Slot.PENDING : Slot.PENDING + 1]
        self.at_risk = False  #: a dynamic pass has ended since the last step, so the mark may be set
        self.known = [0] * LEDGER_SIZE  #: the slots when the host last saw them
        self._unseen_steps = 0
        self._arrival: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._mirror = torch.empty(LEDGER_SIZE, dtype=torch.int32, device="cpu", pin_memory=True)
            _background.add(self)

    def skip_pending(self) -> bool:
        """Waits for the device if the mark may be set."""
        return self.at_risk and bool(self.mark)

    def mark_if_not_finite(self, grads: list[Tensor], scale: Tensor) -> None:
        logged = self.slots[Slot.SCALE : Slot.SCALE + 1]
        logged.copy_(torch.where(self.mark != 0, logged, scale.to(logged.device).reshape(1).view(torch.int32)))
        kernels.squared_norms([grad.coalesce().values() if grad.is_sparse else grad for grad in grads], self.mark)
        self.at_risk = True

    def finish_step(self) -> None:
        kernels.finish_step(self.slots)
        self.at_risk = False
        self.poll()

    def poll(self) -> None:
        """After a step: learn what there is to learn without waiting."""
        device = self.slots.device
        if device.type != "cuda":
            self.read()
        elif not recording.capturing(device):
            self._unseen_steps += 1
            if self._arrival is not None and self._arrival.query():
                self._arrival = None
                self._report(self._mirror.tolist())
            if self._arrival is None and self._unseen_steps >= _LOOK_EVERY:
                self._mirror.copy_(self.slots, non_blocking=True)
                self._arrival = torch.cuda.current_stream(device).record_event()
                self._unseen_steps = 0

    def read(self) -> list[int]:
        """The slots as they are now. Waits for the device."""
        self._arrival = None
        self._report(self.slots.tolist())
        return self.known

    def _report(self, slots: list[int]) -> None:
        told, skipped = self.known[Slot.SKIPPED], slots[Slot.SKIPPED]
        self.known = slots
        if told == skipped or not session.current.verbosity:
            return
        if skipped - told > RING_SIZE:
            print(f"Gradient overflow.  Skipped {skipped - told - RING_SIZE} steps before these:")
        for skip in range(max(told, skipped - RING_SIZE), skipped):
            at = Slot.RING + 2 * (skip % RING_SIZE)
            (scale,) = struct.unpack("f", struct.pack("i", slots[at + 1]))
            print(f"Gradient overflow.  Skipping step, loss scaler {slots[at]} reducing loss scale to {scale}")


@atexit.register
def _report_last_skips() -> None:
    for ledger in list(_background):
        with contextlib.suppress(RuntimeError):  # a GPU that has failed has already said so
            ledger.read()
