"""The two halves of an update, which `step` runs once and `closures` may run many times."""

from __future__ import annotations

from shim.core import events, tensor_lists
from shim.core.loop import upkeep
from shim.core.loop.record import OptimizerRecord
from shim.core.update import torch_optim


def prepare(record: OptimizerRecord) -> None:
    """Make the masters, their gradients and the skip flag final."""
    upkeep.require_unscaled(record, "optimizer.step()")
    table = upkeep.follow_edits(record, final=True)
    if record.shared:
        record.shared.drop_used_grads(by_anyone=False)
        upkeep.check_grads(record, record.shared.params())  # another optimizer's pass flags only that optimizer
    if record.skips.must_recheck:
        upkeep.check_grads(record, table.masters + table.plain)
    record.skips.settle()
    events.tell("before_step", record)


def must_skip(record: OptimizerRecord) -> bool:
    """For an optimizer that takes its own step. Waits for the device."""
    if record.skips.may_skip and tensor_lists.capturing(record.table.device):
        raise RuntimeError(
            f"This {type(record.optimizer).__name__} takes its own step, so the host decides whether to skip it, and "
            "a CUDA graph can't capture that. Use shim.optimizers, or torch.optim.SGD, Adam or AdamW without "
            f"{', '.join(torch_optim.UNCOVERED)}, or a static loss_scale."
        )
    return record.skips.skip_pending()


def copy_down(record: OptimizerRecord) -> None:
    """After an optimizer's own code has run: round its masters into the weights."""
    record.sync.after_update(record.master_grads.read(), fused=False)
