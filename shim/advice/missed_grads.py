"""Notices gradients of half weights that never reach the masters: edited after the block, or made outside one."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

from torch import Tensor, nn

from shim.advice.evidence import Answer, Sighting, checksums, is_audit, names
from shim.core import events, session, tensor_lists
from shim.core.grads.stash import Phase
from shim.core.loop.record import OptimizerRecord

_WINDOW = 8  # weights that are watched at each step, in turn. Audits watch them all.
_EDITED = (
    "The gradients of {} were changed after they had been passed to the float32 master weights, so optimizer.step() "
    "ignores the change. Clip or edit the gradients of amp.master_params(optimizer), not of model.parameters(), and "
    "run every backward inside amp.scale_loss."
)
_BYPASSED = (
    "optimizer.step() ignores the gradients of {}: they never reached the float32 master weights. Run backward inside "
    "`with amp.scale_loss(loss, optimizer) as scaled_loss:`, and pass it every optimizer that needs these gradients. "
    "Assign gradients of your own to amp.master_params(optimizer), in float32: p.grad = gradient.float()."
)


class _Watch:
    """The half gradients of one optimizer."""

    def __init__(self, record: OptimizerRecord) -> None:
        self.warned = False
        self._steps = 0
        self._late: list[tuple[str, Answer]] = []  # about earlier steps
        self.start_over(record)

    def start_over(self, record: OptimizerRecord) -> None:
        self.had_pass = False
        self.visited = False  #: by another optimizer's pass, ahead of its own
        self._edited: list[Tensor] = []
        self._asked: list[tuple[str, Answer]] = []
        self.accept(record)

    def accept(self, record: OptimizerRecord, after_own_pass: bool = False) -> None:
        """Take the gradients as they are now to be in order."""
        self.had_pass |= after_own_pass
        weights, audit = record.table.weights, is_audit(self._steps, record.table.device)
        start = self._steps * _WINDOW % len(weights) if len(weights) > _WINDOW else 0
        self._seen = Sighting(weights if audit else weights[start : start + _WINDOW])
        is_worth_it = audit and self.had_pass and self._seen.owners
        # An edit through `.data` leaves no sign but the values.
        self._sums = checksums(tensor_lists.grads(self._seen.owners)) if is_worth_it else None

    def look(self, record: OptimizerRecord, at_step: bool = False) -> None:
        """Note what has happened to the gradients of a pass since they were accepted."""
        if not self.had_pass or record.stash.phase is not Phase.UNSCALED:
            return
        gone, written = self._seen.changes()
        if at_step or not record.replicas.replaces_grads():
            self._edited += gone + written
        if self._sums is not None and not (gone or written or tensor_lists.capturing(record.table.device)):
            owners = self._seen.owners
            self._asked.append((_EDITED, Answer(owners, checksums(tensor_lists.grads(owners)) != self._sums)))

    def before_own_pass(self, record: OptimizerRecord) -> None:
        """The pass is about to replace what a plain backward may have left."""
        is_first = not (self.had_pass or self.visited or record.replicas.replaces_grads())
        if is_first and self._steps and is_audit(self._steps, record.table.device) and (new := self._seen.changes()[1]):
            self._asked.append((_BYPASSED, Answer(new, checksums(tensor_lists.grads(new)) != 0)))

    def verdict(self, record: OptimizerRecord) -> str | None:
        self.look(record, at_step=True)
        found = [(_EDITED, self._edited), (_BYPASSED, self._without_pass(record))]
        waiting, self._late = self._late + self._asked, []
        for message, answer in waiting:
            if answer.has_arrived():
                found.append((message, answer.picked()))
            else:
                self._late.append((message, answer))
        self._steps += self.had_pass
        self.start_over(record)
        return next((message.format(names(weights)) for message, weights in found if weights), None)

    def _without_pass(self, record: OptimizerRecord) -> list[Tensor]:
        """Waits for the device, but only in a step that has new half gradients and none on its masters."""
        if self.had_pass or tensor_lists.any_present(record.master_grads.read()):
            return []
        written = self._seen.changes()[1]
        if not written or tensor_lists.capturing(record.table.device):
            return []
        return list(compress(written, checksums(tensor_lists.grads(written)).tolist()))


class MissedGrads(events.Listener):
    def __init__(self) -> None:
        self._watches: weakref.WeakKeyDictionary[OptimizerRecord, _Watch] = weakref.WeakKeyDictionary()

    def _watched(self, records: Iterable[OptimizerRecord]) -> list[tuple[OptimizerRecord, _Watch]]:
        return [(record, watch) for record in records if (watch := self._watches.get(record)) and not watch.warned]

    def initialized(self, models: Sequence[nn.Module], records: Sequence[Any], policy: Any) -> None:
        for record in records:
            if policy.masters and record not in self._watches:
                self._watches[record] = _Watch(record)

    def pass_began(self, backward: events.BackwardPass) -> None:
        for record, watch in self._watched(session.current.records_of_thread() if backward.returned is None else ()):
            watch.look(record)
            if record in backward.records:
                watch.before_own_pass(record)

    def pass_ended(self, backward: events.BackwardPass) -> None:
        """A pass may write to any optimizer's half gradients, as a generator's does to its discriminator's."""
        for record, watch in self._watched(session.current.records_of_thread() if backward.returned is None else ()):
            if record in backward.records or watch.had_pass:
                watch.accept(record, after_own_pass=record in backward.records)
            else:
                watch.visited = True

    def pass_failed(self, backward: events.BackwardPass) -> None:
        for record, watch in self._watched(session.current.records_of_thread()):
            watch.accept(record)

    def zeroed(self, record: OptimizerRecord) -> None:
        for _, watch in self._watched([record]):
            watch.start_over(record)

    def before_step(self, record: OptimizerRecord) -> None:
        for _, watch in self._watched([record]):
            if message := watch.verdict(record):
                watch.warned = True
                events.warn_at_caller(message)
