"""An edit of one half weight between two steps, which the script may yet take back, as SAM and FGM do."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_ROUNDINGS = 1.5  # a finite difference adds three times, and each sum may be off by half a step of the dtype


@dataclass
class Edit:
    weight: Tensor
    master: Tensor
    given: Tensor  #: the weight as shim last left it
    reach: Tensor | None = None  #: the furthest from that at which a forward, a pass or a look has seen each element
    applied: Tensor | None = None  #: the weight when the master last followed it
    master_before: Tensor | None = None  #: the master ahead of that

    def look(self) -> None:
        distance = (self.weight.detach() - self.given).abs()
        self.reach = distance if self.reach is None else torch.maximum(self.reach, distance)

    def apply_for_now(self) -> None:
        """As `apply`, but keep what a later call needs to give the master its digits back."""
        before = self.master.detach().clone() if self.master_before is None else self.master_before
        self.apply()
        self.look()
        self.applied, self.master_before = self.weight.detach().clone(), before

    def apply(self) -> None:
        """Write the elements that were changed, and not taken back, into the master."""
        now, master = self.weight.detach(), self.master.detach()
        last, rounded = self.given if self.applied is None else self.applied, master.to(now.dtype)
        changed = (now != last) & (now != rounded)  # a checkpoint sets both, and its digits stand
        original = master if self.master_before is None else torch.where(rounded == last, self.master_before, master)
        master.copy_(torch.where(changed, torch.where(self._taken_back(now), original, now.float()), master))

    def _taken_back(self, now: Tensor) -> Tensor:
        """Adding and subtracting in half precision does not come back exactly, so rounding is allowed for."""
        if self.reach is None:
            return now == self.given
        distance, limits = (now - self.given).abs(), torch.finfo(now.dtype)
        rounding = _ROUNDINGS * limits.eps * (self.given.abs().float() + self.reach + limits.tiny)
        is_near = distance <= rounding
        came_back = 2 * distance.where(is_near, 0).float().sum() < self.reach.where(is_near, 0).float().sum()
        return (distance == 0) | (is_near & came_back)
