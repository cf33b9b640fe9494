"""Notices gradients that a block left multiplied by the loss scale, when they reach a clip or an update.

Backward gives a gradient to every tensor under the loss, and the block unscales only those of its optimizers. The
others are harmless for as long as the script zeroes or ignores them, as a GAN does.
"""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shim.advice.evidence import Sighting, checksums, names
from shim.core import events, patching, session, tensor_lists
from shim.core.grads.reach import leaves_under
from shim.core.grads.stash import Phase
from shim.core.loop.record import OptimizerRecord

_FOLLOW_FOR = 8  # passes after an audit


@dataclass
class _Stray:
    """A scaled gradient, as the latest pass left it. It keeps nothing alive."""

    param: weakref.ref[Tensor]
    grad: weakref.ref[Tensor]
    version: int
    checksum: Tensor

    def is_intact(self) -> bool:
        param, grad = self.param(), self.grad()
        return (
            param is not None
            and grad is not None
            and param.grad is grad
            and tensor_lists.versions([grad]) == [self.version]
        )


class _Thread(threading.local):
    def __init__(self) -> None:
        self.strays: dict[int, _Stray] = {}  # by their parameter's id
        self.passes_left = 0
        self.scale: Any = 1.0  # of the latest audit


class StillScaled(events.Listener):
    def __init__(self) -> None:
        self._thread = _Thread()
        self._passes: weakref.WeakKeyDictionary[OptimizerRecord, tuple[int, int]] = weakref.WeakKeyDictionary()
        #: Parameters that were named in a warning, or whose gradients the script unscales or zeroes through `.data`.
        self._settled = WeakIdKeyDictionary()

    def pass_began(self, backward: events.BackwardPass) -> None:
        if not backward.records or backward.returned or not backward.is_scaled:
            return
        thread, record = self._thread, backward.records[0]
        count, due = self._passes.get(record, (0, 0))
        audit = count >= due and not tensor_lists.capturing(record.table.device)
        # At passes 1, 2, 3, 5, 8, 12, 18 and so on. Powers of two would miss a loss that comes every third step.
        self._passes[record] = count + 1, count + 1 + count // 2 if audit else due
        thread.passes_left = _FOLLOW_FOR if audit else thread.passes_left - 1
        if thread.passes_left < 0 or tensor_lists.capturing(record.table.device):
            thread.strays = {}
        thread.scale = backward.scale if audit else thread.scale
        if audit or thread.strays:
            # What this pass adds to stays scaled, so make sure of that before its checksum is lost.
            self._confirm(param for each in backward.records for param in each.table.plain)
            known: list[Any] = [stray.param() for stray in thread.strays.values() if stray.is_intact()]
            backward.cleanup.callback(self._follow, known, Sighting(self._left_out(backward) if audit else []))

    def _left_out(self, backward: events.BackwardPass) -> list[Tensor]:
        """What this pass may give a gradient that it won't unscale. A half weight's never reaches its master."""
        others = session.current.records_of_thread(but=backward.records)
        safe = set(tensor_lists.ids(backward.trained()))
        safe.update(id(weight) for other in others for weight in other.table.weights)
        found = [*leaves_under(backward.loss), *(param for other in others for param in other.table.plain)]
        return list({id(p): p for p in found if id(p) not in safe and p not in self._settled}.values())

    def _follow(self, known: list[Tensor], others: Sighting) -> None:
        params = known + others.changes()[1]
        grads, params = tensor_lists.drop_none_rows(tensor_lists.grads(params), params)
        rows = zip(params, grads, tensor_lists.versions(grads), checksums(grads) if grads else (), strict=True)
        self._thread.strays = {id(p): _Stray(weakref.ref(p), weakref.ref(g), at, total) for p, g, at, total in rows}
        if any(all(id(p) not in record.table.trained_ids for record in session.current.records) for p in params):
            _hear_other_optimizers.apply(self)

    def _confirm(self, params: Iterable[Tensor]) -> list[Tensor]:
        """Those of `params` whose gradients are still scaled. Only if all signs say so does it wait for the device."""
        strays = self._thread.strays
        suspects = [p for p in params if id(p) in strays and strays[id(p)].is_intact()] if strays else []
        if not suspects or tensor_lists.capturing(suspects[0].device):
            return []
        now = checksums(tensor_lists.grads(suspects))
        then = torch.stack([strays[id(p)].checksum.to(now.device) for p in suspects])
        # Unscaling divides a checksum by the scale's square. Any other edit through `.data` leaves it scaled.
        confirmed, scale = [], float(self._thread.scale)
        for param, before, after in zip(suspects, then.tolist(), now.tolist(), strict=True):
            if before and (after * scale <= before if scale > 1 else after != before):
                self._settle(param)
            elif 0 < after < math.inf:  # an overflow skips the step
                confirmed.append(param)
        return confirmed

    def _settle(self, param: Tensor) -> None:
        self._thread.strays.pop(id(param), None)
        self._settled[param] = True

    def check(self, params: Iterable[Tensor], action: str, remedy: str) -> None:
        if found := self._confirm(params):
            for param in found:
                self._settle(param)
            events.warn_at_caller(
                f"{action} gradients that are still multiplied by the loss scale: {names(found)}. {remedy}"
            )

    def before_clip(self, params: Sequence[Tensor]) -> None:
        for record in session.current.records_of_thread():
            if record.stash.phase is not Phase.UNSCALED and record.scalers[0].static_value != 1:
                self._clipping_too_early(record, params)
        remedy = "Clip only the optimizer's own: clip_grad_norm_(amp.master_params(optimizer), max_norm)."
        self.check(params, "clip_grad_norm_ is about to shrink every gradient by a norm that includes", remedy)

    def _clipping_too_early(self, record: OptimizerRecord, params: Sequence[Tensor]) -> None:
        table = record.table
        its_own = [p for p in params if id(p) in table.trained_ids or id(p) in table.updated_ids]
        if its_own and its_own[0] not in self._settled and tensor_lists.present_grads(table.trained):
            self._settled[its_own[0]] = True
            events.warn_at_caller(
                "clip_grad_norm_ was called while the gradients are still multiplied by the loss scale, so it shrinks "
                "them far too much, or misses the master weights. Clip amp.master_params(optimizer) after the "
                "`with amp.scale_loss` block, and after the last pass with delay_unscale=True."
            )

    def before_step(self, record: OptimizerRecord) -> None:
        remedy = "Pass amp.scale_loss every optimizer that needs the loss's gradients, as a list, or zero them first."
        self.check(record.table.plain, "optimizer.step() is about to apply", remedy)


@patching.row(
    "A hook ahead of every optimizer's step",
    when="a block leaves a scaled gradient that no initialized optimizer owns",
    why="Warns if an optimizer that `initialize` never got is about to apply it.",
)
def _hear_other_optimizers(undo: ExitStack, listener: StillScaled) -> None:
    def before_any_step(optimizer: Any, *arguments: Any) -> None:
        if not torch.compiler.is_compiling() and not hasattr(optimizer, "_amp_stash"):
            params = (param for group in optimizer.param_groups for param in group["params"])
            remedy = "Pass this optimizer to amp.initialize, and to amp.scale_loss in a list with the others."
            listener.check(params, f"{type(optimizer).__name__}.step() is about to apply", remedy)

    undo.enter_context(register_optimizer_step_pre_hook(before_any_step))
