"""Notices what a script does to the half gradients once the masters have had them."""

from __future__ import annotations

import weakref
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.core import alarms, bulk, recording
from shim.core.master_grads import MasterGrads
from shim.core.roster import Roster


def _squares(grads: list[Tensor]) -> Tensor:
    dense = grads if bulk.all_dense(grads) else [grad.detach().to_dense() for grad in grads]
    return kernels.squared_norms(dense).nan_to_num(-1)


class _Audit:
    """Finds edits through `.data`, which leave no trace but the values. Its answer comes without a wait."""

    def __init__(self, weights: list[Tensor], before: Tensor | float) -> None:
        self._weights, self._before = weights, before

    def conclude(self) -> _Audit:
        self._changed = changed = _squares(bulk.grads(self._weights)) != self._before
        self._arrival = None
        if changed.is_cuda:
            self._changed = changed.to("cpu", non_blocking=True)
            self._arrival = torch.cuda.current_stream(changed.device).record_event()
        return self

    def edited(self) -> list[Tensor] | None:
        """None until the device has answered."""
        if self._arrival is not None and not self._arrival.query():
            return None
        return list(compress(self._weights, self._changed.tolist()))


class HalfGrads:
    def __init__(self) -> None:
        self.awaits_step = False  #: there has been a pass since the last step
        self._warned = False
        self._missed: list[Tensor] = []
        # What was last seen. Holding the gradients themselves would keep their memory through the next forward.
        self._weights: list[Tensor] = []
        self._seen: list[weakref.ref[Tensor]] = []
        self._versions: list[int] = []
        self._one_for_all = False  # after a failed pass
        self._steps = 0
        self._audit: _Audit | None = None
        self._concluded: _Audit | None = None
        self._early: _Audit | None = None  # of gradients from ahead of this step's first pass
        self._bypassed: _Audit | None = None  # the same, once a step has gone without them
        #: Since the last step, gradients may have come from a block for other optimizers, or with new parameters.
        self.visited = False

    def _audit_is_due(self, roster: Roster) -> bool:
        """An audit costs passes over the gradients, so it is made at steps 1, 2, 4, 8 and so on."""
        return not self._warned and self._steps & (self._steps + 1) == 0 and not recording.capturing(roster.device)

    def before_own_pass(self, roster: Roster) -> None:
        """The pass is about to replace the half gradients, and with them what a plain backward may have left."""
        if not (self.awaits_step or self.visited) and self._audit_is_due(roster):
            halves, weights = bulk.where_present(bulk.grads(roster.weights), roster.weights)
            if new := [weights[i] for i in self._touched(halves)]:
                self._early = _Audit(new, 0.0).conclude()

    def after_own_pass(self, roster: Roster, master_grads: MasterGrads, grads: list[Any] | None) -> None:
        self.awaits_step, self._one_for_all = bool(roster.weights), False
        self.accept(roster, grads)
        if len(self._weights) < len(roster.weights):
            # Where only an earlier pass gave a gradient, leave zeros, so that `model.zero_grad()` shows there too.
            owners = bulk.where_present(master_grads.read(), roster.weights)[1]
            if len(owners) > len(self._weights):
                self._leave_zeros(roster, [weight for weight in owners if weight.grad is None])

    def after_failed_pass(self, roster: Roster) -> None:
        """The half gradients are gone, and memory may be short: one small one has to stand for them all."""
        if self.awaits_step and not bulk.any_present(bulk.grads(roster.weights)):
            self._one_for_all = True
            self._leave_zeros(roster, [min(roster.weights, key=Tensor.numel)])
        else:
            self.accept(roster)

    def _leave_zeros(self, roster: Roster, weights: list[Tensor]) -> None:
        bulk.set_grads(weights, map(torch.zeros_like, weights))
        self.accept(roster)

    def forget_pass(self) -> None:
        self.awaits_step, self._missed, self._audit, self._early = False, [], None, None

    def accept(self, roster: Roster, grads: list[Any] | None = None) -> None:
        """Take the half gradients as they are now to be in order. A caller that has just read them passes `grads`."""
        if self.awaits_step:
            halves, self._weights = bulk.where_present(grads or bulk.grads(roster.weights), roster.weights)
            self._seen, self._versions = list(map(weakref.ref, halves)), bulk.versions(halves)
            self._audit = _Audit(self._weights, _squares(halves)) if halves and self._audit_is_due(roster) else None

    def _touched(self, halves: list[Tensor]) -> list[int]:
        """The positions of the gradients that are not as `accept` last saw them."""
        untouched = set(zip(bulk.ids(map(weakref.ref.__call__, self._seen)), self._versions, strict=True))
        return [
            i for i, key in enumerate(zip(bulk.ids(halves), bulk.versions(halves), strict=True)) if key not in untouched
        ]

    def _changes(self, roster: Roster) -> tuple[list[Tensor], list[Tensor]]:
        """The weights whose gradients have been edited since `accept`, and those whose gradients have been zeroed."""
        halves, weights = bulk.where_present(bulk.grads(roster.weights), roster.weights)
        seen, versions = list(map(weakref.ref.__call__, self._seen)), bulk.versions(halves)
        if bulk.same(halves, seen) and versions == self._versions:
            return [], []
        self._audit = None
        edited: list[Tensor] = []
        zeroed = [weight for weight in self._weights if weight.grad is None]
        rows = self._touched(halves)
        if rows and not recording.capturing(roster.device):
            for i, square in zip(rows, _squares([halves[i] for i in rows]).tolist(), strict=True):
                (edited if square else zeroed).append(weights[i])
        return edited, zeroed

    def zeroed(self, roster: Roster, note_edits: bool) -> set[int]:
        """The ids of the weights whose gradients the script has given up since the last pass, with no step between."""
        edited, zeroed = self._changes(roster) if self.awaits_step else ([], [])
        given_up = set(bulk.ids(roster.weights if zeroed and self._one_for_all else zeroed))
        missed = self._missed + edited if note_edits else []
        self._missed = [weight for weight in missed if id(weight) not in given_up]
        if given_up:
            self._early = None
        return given_up

    def look(self, roster: Roster, zeroing_counts: bool = False) -> None:
        """Note the changes that the masters have missed."""
        if not self._warned:
            edited, zeroed = self._changes(roster)
            self._missed += edited + (zeroed if zeroing_counts else [])
            if self._audit is not None:
                self._concluded, self._audit = self._audit.conclude(), None

    def before_step(self, roster: Roster, master_grads: MasterGrads) -> None:
        had_pass = self.awaits_step
        # Without a pass of its own, it may still have got gradients through masters that it shares.
        if had_pass or (roster.weights and not bulk.any_present(master_grads.read())):
            self.look(roster, zeroing_counts=had_pass)
        if self._concluded and not recording.capturing(roster.device):
            edited = self._concluded.edited()
            if edited is not None:
                self._missed, self._concluded, had_pass = self._missed + edited, None, had_pass or bool(edited)
        self._bypassed, self.visited = self._bypassed or self._early, False
        if self._bypassed and not recording.capturing(roster.device):
            bypassed = self._bypassed.edited()
            if bypassed is not None:
                had_pass = had_pass and bool(self._missed)
                self._missed, self._bypassed = self._missed + bypassed, None
        missed = list({id(weight): weight for weight in self._missed}.values())
        self._steps += self.awaits_step
        self.forget_pass()
        if missed and not self._warned:
            self._warned = True
            alarms.missed_gradients(missed, had_pass)
