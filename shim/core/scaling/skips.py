"""One optimizer's skipped steps. On a GPU the kernels decide on a skip, and the host hears of it later."""

from __future__ import annotations

import torch
from torch import Tensor

from shim import kernels
from shim.core import events, tensor_lists
from shim.kernels import plain
from shim.kernels.settings import LEDGER_SIZE, Slot

_LOOK_EVERY = 4  # steps between background copies from a GPU


def host_can_read(device: torch.device) -> bool:
    """Whether the host may decide on a skip itself. On a GPU that would mean waiting."""
    return device.type != "cuda"


class SkipState:
    """The flag that skips the next step, the counts of steps taken and skipped, and a log of the latest skips."""

    def __init__(self, device: torch.device) -> None:
        self.slots = torch.zeros(LEDGER_SIZE, dtype=torch.int32, device=device)  #: indexed by `Slot`
        self.skip_flag: Tensor = self.slots[Slot.PENDING : Slot.PENDING + 1]
        self.may_skip = False  #: a dynamic pass since the last step was not seen to be clean
        self.must_recheck = False  #: the flag was cleared, and the gradients that set it may still be there
        self.known = [0] * LEDGER_SIZE  #: the slots when the host last saw them
        self._unseen_steps = 0
        self._arrival: torch.cuda.Event | None = None
        if device.type == "cuda":
            self._mirror = torch.empty(LEDGER_SIZE, dtype=torch.int32, device="cpu", pin_memory=True)

    def skip_pending(self) -> bool:
        """Waits for the device if the flag may be set."""
        return self.may_skip and bool(self.skip_flag)

    def settle(self) -> None:
        """Kernels that read the flag on the host would each wait for it. Once it is seen to be clear, none needs it."""
        if self.may_skip and plain.may_wait(self.slots.device):
            self.may_skip = bool(self.skip_flag)

    def skip_if_not_finite(self, grads: list[Tensor], scale: Tensor) -> None:
        logged = self.slots[Slot.SCALE : Slot.SCALE + 1]
        logged.copy_(torch.where(self.skip_flag != 0, logged, scale.to(logged.device).reshape(1).view(torch.int32)))
        tensor_lists.squared_norms(grads, self.skip_flag)
        self.may_skip = True

    def forget_overflow(self) -> None:
        """The script has gone back to a checkpoint, from before the pass that overflowed."""
        if self.may_skip:
            self.skip_flag.zero_()
            self.must_recheck = True

    def finish_step(self) -> None:
        kernels.finish_step(self.slots, self.may_skip)
        self.may_skip = self.must_recheck = False
        self.poll()

    def poll(self) -> None:
        """After a step: learn what there is to learn without waiting."""
        device = self.slots.device
        if device.type != "cuda":
            self.read()
        elif not tensor_lists.capturing(device):
            self._unseen_steps += 1
            if self._arrival is not None and self._arrival.query():
                self._arrival = None
                self._learn(self._mirror.tolist())
            if self._arrival is None and self._unseen_steps >= _LOOK_EVERY:
                self._mirror.copy_(self.slots, non_blocking=True)
                self._arrival = torch.cuda.current_stream(device).record_event()
                self._unseen_steps = 0

    def read(self) -> list[int]:
        """The slots as they are now. Waits for the device."""
        self._arrival = None
        self._learn(self.slots.tolist())
        return self.known

    def _learn(self, slots: list[int]) -> None:
        earlier, self.known = self.known, slots
        if earlier[Slot.SKIPPED] != slots[Slot.SKIPPED]:
            events.tell("skips_seen", earlier, slots)
