"""Explains a long run of skipped steps, once."""

from __future__ import annotations

import weakref

from shim.advice.evidence import names
from shim.core import events, tensor_lists
from shim.core.loop.record import OptimizerRecord
from shim.core.replicas import shards
from shim.kernels.settings import Slot

LONG_RUN = 25  # skips in a row: the usual search from 2**16 down to 1 takes 16
#: The number of steps taken before the run that was explained.
_explained: weakref.WeakKeyDictionary[OptimizerRecord, int] = weakref.WeakKeyDictionary()


class LongSkips(events.Listener):
    def after_step(self, record: OptimizerRecord) -> None:
        explain(record)


def explain(record: OptimizerRecord) -> None:
    """Call while the step's gradients still exist."""
    known, table = record.skips.known, record.table
    if known[Slot.STREAK] < LONG_RUN or _explained.get(record) == known[Slot.TAKEN]:
        return
    if tensor_lists.capturing(table.device):
        return
    _explained[record] = known[Slot.TAKEN]
    weights = table.weights + shards.local(table.plain) if known[Slot.BAD_LOSS] else []
    if ruined := [weight for weight in weights if not weight.isfinite().all()]:
        return events.warn_at_caller(
            f"{known[Slot.STREAK]} optimizer steps in a row were skipped: the weights themselves are not finite, for "
            f"{names(ruined)}. Look for a learning rate that is too high, or for code that moves them along a gradient "
            "that may overflow, as DARTS does: use gradient.nan_to_num(1, 1, 1) there."
        )
    all_grads = record.master_grads.read() + shards.local(tensor_lists.grads(table.plain))
    grads, params = tensor_lists.drop_none_rows(all_grads, table.trained)
    bad = [param for param, grad in zip(params, grads, strict=True) if not grad.to_dense().isfinite().all()]
    if known[Slot.BAD_LOSS]:
        cause = (
            "the loss itself is not finite (inf or NaN), which no loss scale can cure. Check the batch, the "
            "learning rate and the forward pass"
        )
    else:
        cause = (
            "the loss is finite, but the gradients overflow at every scale tried. Look for a steep point in the "
            "backward pass (sqrt, log or a division near 0), lower min_loss_scale if you set it, or try O4 or O5"
        )
    where = f" Gradients are not finite for {names(bad)}." if bad else ""
    events.warn_at_caller(
        f"{known[Slot.STREAK]} optimizer steps in a row were skipped: {cause}.{where} The weights are unchanged. "
        "amp.diagnose(model) finds the module where it starts."
    )
