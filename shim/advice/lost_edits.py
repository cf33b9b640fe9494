"""Notices a lasting edit of a half weight through `.data`, which the next step overwrites from the master."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from shim.advice.evidence import Answer, checksums, is_audit, names
from shim.core import events, tensor_lists
from shim.core.loop.record import OptimizerRecord
from shim.core.weights.table import ParamTable


@dataclass
class _Watch:
    steps: int = 0
    left: tuple[ParamTable, Tensor] | None = None  #: the weights' checksums as the last step left them
    answer: Answer | None = None
    warned: bool = False


class LostEdits(events.Listener):
    def __init__(self) -> None:
        self._watches: weakref.WeakKeyDictionary[OptimizerRecord, _Watch] = weakref.WeakKeyDictionary()

    def after_step(self, record: OptimizerRecord) -> None:
        if not record.table.weights:
            return
        watch = self._watches.get(record) or self._watches.setdefault(record, _Watch())
        if not watch.warned and is_audit(watch.steps, record.table.device):
            watch.left = record.table, checksums(record.table.weights)
        watch.steps += 1

    def before_step(self, record: OptimizerRecord) -> None:
        if (watch := self._watches.get(record)) is None:
            return
        left, watch.left = None if record.sync.is_ahead_of_step else watch.left, None
        if left and left[0] is record.table and not watch.answer and not tensor_lists.capturing(record.table.device):
            watch.answer = Answer(record.table.weights, _edited(*left))
        if watch.answer and watch.answer.has_arrived():
            lost, watch.answer = [weight for weight in watch.answer.picked() if weight.requires_grad], None
            if lost:
                watch.warned = True
                events.warn_at_caller(
                    f"{names(lost)} were edited through .data, which the float32 master weights can't see, so "
                    "optimizer.step() undoes the edit. Call amp.weights_to_masters(optimizer) after it, or edit "
                    "amp.master_params(optimizer) and call amp.masters_to_weights(optimizer)."
                )


def _edited(table: ParamTable, left: Tensor) -> Tensor:
    """The weights that have changed, and are further from their masters than adding and subtracting leaves them."""
    weights, masters = checksums(table.weights), checksums(table.masters)
    sizes = torch.tensor(list(map(Tensor.numel, table.weights)), device="cpu").clamp(min=1)
    typical = (masters / sizes.to(masters.device, non_blocking=True)).max().sqrt()
    step = max(torch.finfo(dtype).eps for dtype in tensor_lists.dtypes(table.weights))
    rounding = step * (2 * masters + 8 * masters.sqrt() * typical)
    return (weights != left.to(weights.device)) & ((weights - masters).abs() > rounding)
