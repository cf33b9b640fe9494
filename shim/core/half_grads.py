"""Notices what a script does to the half gradients once the masters have had them."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor

from shim import kernels
from shim.core import alarms, bulk, recording
from shim.core.master_grads import MasterGrads
from shim.core.roster import Roster


class HalfGrads:
    def __init__(self) -> None:
        self.awaits_step = False  #: there has been a pass since the last step
        self._warned = False
        self._missed: list[Tensor] = []
        # What was last seen. Holding the gradients themselves would keep their memory through the next forward.
        self._weights: list[Tensor] = []
        self._ids: list[int] = []
        self._versions: list[int] = []
        self._witness: weakref.ref[Tensor] | None = None  # tells new gradients from old ones at the same addresses

    def after_own_pass(self, roster: Roster) -> None:
        self.awaits_step, self._missed = bool(roster.weights), []
        self.accept(roster)

    def after_failed_pass(self, roster: Roster) -> None:
        """The half gradients are gone. Leave one of zeros, so that a `model.zero_grad()` will still show."""
        if self.awaits_step and not bulk.any_present(bulk.grads(roster.weights)):
            weight = min(filter(bulk.requires_grad, roster.weights), key=Tensor.numel, default=None)
            if weight is not None:
                weight.grad = torch.zeros_like(weight)
        self.accept(roster)

    def forget_pass(self) -> None:
        self.awaits_step, self._missed = False, []

    def accept(self, roster: Roster) -> None:
        """Take the half gradients as they are now to be in order."""
        if self.awaits_step:
            halves, self._weights = bulk.where_present(bulk.grads(roster.weights), roster.weights)
            self._ids, self._versions = bulk.ids(halves), bulk.versions(halves)
            self._witness = weakref.ref(halves[0]) if halves else None

    def _changes(self, roster: Roster) -> tuple[list[Tensor], list[Tensor]]:
        """The weights whose gradients have been edited since `accept`, and those whose gradients have been zeroed."""
        halves, weights = bulk.where_present(bulk.grads(roster.weights), roster.weights)
        same_pass = self._witness is not None and self._witness() is not None
        if same_pass and bulk.ids(halves) == self._ids and bulk.versions(halves) == self._versions:
            return [], []
        edited: list[Tensor] = []
        zeroed = [weight for weight in self._weights if weight.grad is None]
        untouched = set(zip(self._ids, self._versions, strict=True)) if same_pass or self.awaits_step else set()
        now = zip(halves, bulk.versions(halves), strict=True)
        rows = [i for i, (grad, version) in enumerate(now) if (id(grad), version) not in untouched]
        if rows and not recording.capturing(roster.device):
            squares = kernels.squared_norms([halves[i].detach().to_dense() for i in rows])
            for i, square in zip(rows, squares.tolist(), strict=True):
                (edited if square else zeroed).append(weights[i])
        return edited, zeroed

    def zeroed(self, roster: Roster) -> set[int]:
        """The ids of the weights whose gradients the script has given up since the last pass, with no step between."""
        zeroed = set(bulk.ids(self._changes(roster)[1])) if self.awaits_step else set()
        return set(bulk.ids(roster.weights)) if zeroed and zeroed.issuperset(bulk.ids(self._weights)) else zeroed

    def look(self, roster: Roster) -> None:
        """Note the changes that were meant to steer the step. Zeroing every gradient is not."""
        if not self._warned:
            edited, zeroed = self._changes(roster)
            self._missed += edited + (zeroed if self.awaits_step and len(zeroed) < len(self._weights) else [])

    def before_step(self, roster: Roster, master_grads: MasterGrads) -> None:
        had_pass = self.awaits_step
        # Without a pass of its own, it may still have got gradients through masters that it shares.
        if had_pass or (roster.weights and not bulk.any_present(master_grads.read())):
            self.look(roster)
        missed = list({id(weight): weight for weight in self._missed}.values())
        self.forget_pass()
        if missed:
            self._warned = True
            alarms.missed_gradients(missed, had_pass)
