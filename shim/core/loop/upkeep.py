"""Keeps a record in line with what the script does between calls: new groups, edited weights, zeroed gradients."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from shim.core import events, session, tensor_lists
from shim.core.grads.master_grads import MasterGrads
from shim.core.grads.sharded_stash import ShardedStash
from shim.core.grads.stash import Phase
from shim.core.loop.record import OptimizerRecord, Stage
from shim.core.policy import Policy
from shim.core.replicas import ddp, sharded, shards
from shim.core.scaling import handover
from shim.core.scaling.scaler import LossScaler
from shim.core.scaling.skips import SkipState
from shim.core.update.state import forget_state
from shim.core.weights import state_view
from shim.core.weights.sync import MasterSync
from shim.core.weights.table import ParamTable


def new_record(optimizer: Any, policy: Policy, scalers: list[LossScaler]) -> OptimizerRecord:
    table = ParamTable(optimizer.param_groups, bool(policy.masters))
    parts = MasterSync(table), MasterGrads(table.masters), SkipState(table.device)
    record = OptimizerRecord(weakref.ref(optimizer), policy, scalers, len(scalers), table, *parts)
    _meet_other_optimizers(record, own_masters=[])
    session.current.records.add(record)
    return record


def follow_groups(record: OptimizerRecord) -> None:
    """Catch up with changes to the parameter groups."""
    if record.table.matches(record.optimizer.param_groups):
        return
    earlier = record.table
    record.sync.pull_weight_edits()
    record.table = ParamTable(record.optimizer.param_groups, bool(record.policy.masters))
    record.sync.follow_table(record.table)
    _start_over_with_masters(record)
    _meet_other_optimizers(record, earlier.masters)


def follow_edits(record: OptimizerRecord, everything: bool = False, final: bool = False) -> ParamTable:
    """Catch up with the groups and with edits of the weights. The options are those of `pull_weight_edits`."""
    follow_groups(record)
    record.sync.pull_weight_edits(everything, final)
    if record.sync.has_moved:
        _start_over_with_masters(record)
    return record.table


def _start_over_with_masters(record: OptimizerRecord) -> None:
    record.sync.has_moved = False
    record.master_grads.reveal()
    record.master_grads = MasterGrads(record.table.masters)
    forget_state(record.optimizer)


def _meet_other_optimizers(record: OptimizerRecord, own_masters: list[Tensor]) -> None:
    file_state_under_masters(record)
    for other in session.current.records:
        updated = other.table.masters + other.table.plain
        if other is not record and (common := [p for p in updated if id(p) in record.table.updated_ids]):
            record.shared.share(other.shared, common)
            other.master_grads.reveal()
    in_use = set(tensor_lists.ids(own_masters + record.shared.params()))
    tensor_lists.clear_grads(p for p in record.table.masters if id(p) not in in_use)  # left by a dead optimizer


def file_state_under_masters(record: OptimizerRecord) -> None:
    if record.policy.masters:
        state_view.adopt([record.optimizer, *record.wrappers])


def show_masters(record: OptimizerRecord) -> None:
    """The script is about to get the masters, and may hand them to code that reads `.grad` without Python."""
    follow_edits(record)
    if record.master_grads.hidden:
        record.master_grads.reveal()


def masters_to_weights(record: OptimizerRecord) -> None:
    follow_edits(record, final=True)
    record.sync.copy_down()


def before_pass(record: OptimizerRecord) -> None:
    """What `scale_loss` and `amp.grad` both begin with."""
    follow_groups(record)
    follow_sharding(record)
    is_first, record.thread = not record.sync.started, threading.get_ident()
    record.sync.before_pass()
    if record.sync.has_moved:
        _start_over_with_masters(record)
    if is_first:
        handover.note_training(record.table.trained, record.scalers)
        if record.skips.slots.device != record.table.device:  # the model was moved after `initialize`
            record.skips = SkipState(record.table.device)
    ranks_must_agree = record.policy.masters or record.scalers[0].dynamic
    if ranks_must_agree and not ddp.watch_for_wrappers.is_applied:
        ddp.watch_for_wrappers.apply()  # again, after `handle._deactivate()`
    record.replicas.join(record.table, record.sync)
    if ranks_must_agree:
        record.replicas.require_even_inputs()


def follow_sharding(record: OptimizerRecord) -> None:
    """Not at `initialize`, since FullyShardedDataParallel may come after it."""
    if record.sharding.table is record.table or not shards.running() or record.stash.phase is not Phase.UNSCALED:
        return
    sharding = sharded.Sharding(record.table)
    if sharding:
        sharded.require_float32_weights(record.policy)
        record.stash = ShardedStash(sharding.ids, sharding.overwritten_ids)
    record.membership.require_intact(record.table.trained_ids - sharding.ids, record.policy)
    record.sharding = sharding


def drop_stale_grads(record: OptimizerRecord) -> None:
    """Drop the masters' gradients that a step has used, or whose half gradients the script has zeroed."""
    if record.shared:
        record.shared.drop_used_grads(by_anyone=True)
    if record.stage is Stage.STEP_FAILED:
        record.stage = Stage.BETWEEN_STEPS
        record.skips.forget_overflow()
        record.zeroing.forget_pass()
        record.master_grads.clear()
    _drop_zeroed(record)


def _drop_zeroed(record: OptimizerRecord) -> None:
    if record.stash.phase is Phase.UNSCALED and (zeroed := set(tensor_lists.ids(record.zeroing.given_up()))):
        pairs = zip(record.table.weights, record.table.masters, strict=True)
        record.master_grads.clear(keep=frozenset(id(master) for weight, master in pairs if id(weight) not in zeroed))
        events.tell("zeroed", record)


@contextlib.contextmanager
def writing_half_grads(records: Iterable[OptimizerRecord]) -> Iterator[None]:
    """Round work that may write these optimizers' half gradients without zeroing them: another's pass, or a clip."""
    waiting = [record for record in records if record.zeroing.awaits_step and record.stash.phase is Phase.UNSCALED]
    for record in waiting:
        _drop_zeroed(record)
    try:
        yield
    finally:
        for record in waiting:
            record.zeroing.accept()


def zero_grad(record: OptimizerRecord, set_to_none: bool, plain_too: bool) -> None:
    """Zero the half and the master gradients, and with `plain_too` all that the optimizer's own method would."""
    follow_groups(record)
    record.stash.discard()
    record.zeroing.forget_pass()
    params = record.table.trained if plain_too else record.table.weights
    if set_to_none:
        tensor_lists.clear_grads(params)
        record.master_grads.clear()
    else:
        has_master_grads = tensor_lists.any_present(record.master_grads.read())
        tensor_lists.zero_grads(params + record.table.masters if has_master_grads else params)
    events.tell("zeroed", record)


def require_unscaled(record: OptimizerRecord, action: str) -> None:
    if record.stash.phase is Phase.IN_BLOCK:
        raise RuntimeError(
            f"{action} was called inside amp.scale_loss, where the gradients are still scaled. "
            "Call it after the `with` block."
        )
    if record.stash.still_delayed():
        raise RuntimeError(
            f"{action} was called after a pass with delay_unscale=True, so the gradients are still scaled. "
            "Give the last pass before it delay_unscale=False."
            + (" Under FSDP's no_sync every pass is delayed, so run the last outside it." if record.sharding else "")
        )


def check_grads(record: OptimizerRecord, params: Iterable[Tensor]) -> None:
    """Have the next step skipped if these gradients, which no pass of its own has checked, are not finite."""
    if record.scalers[0].dynamic and ((grads := tensor_lists.present_grads(params)) or record.sharding):
        record.skips.skip_if_not_finite(shards.local(grads), record.scalers[0].scale)
        record.sharding.agree_on(record.skips.skip_flag)
