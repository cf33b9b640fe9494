"""Edits of half weights between a pass and its step, which adversarial training takes back before that step.

`master_params` carries such an edit to the master at once. Rounding the restored weight into the master again would
then lose its low digits at every step, and with them all small updates.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from shim.core import masters


class _Edit(NamedTuple):
    weight: Tensor
    master: Tensor
    before: Tensor  #: the master, ahead of the edit
    seen: Tensor  #: the weight, at the last look


class TrialEdits:
    def __init__(self) -> None:
        self._edits: dict[int, _Edit] = {}

    def note(self, weight: Tensor, master: Tensor) -> None:
        """Call before the master follows the weight."""
        if id(weight) not in self._edits:
            self._edits[id(weight)] = _Edit(weight, master, master.detach().clone(), weight.detach().clone())

    def take_back(self) -> None:
        """Wherever a weight has returned to its earlier value, so does its master, unless that was itself set since."""
        for weight, master, before, seen in self._edits.values():
            if all(masters.is_alike(weight, other) for other in (master, before, seen)):
                now = weight.detach()
                returned = (now != seen) & (now == before.to(now.dtype)) & (master.detach().to(now.dtype) == seen)
                master.detach().copy_(torch.where(returned, before, master.detach()))
                seen.copy_(now)

    def forget(self) -> None:
        self._edits.clear()
