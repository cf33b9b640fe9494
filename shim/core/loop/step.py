"""`step` of an initialized optimizer: bring the masters up to date, skip or update, copy down, clear."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from shim.core import casts, events, session
from shim.core.grads.stash import Phase
from shim.core.loop import closures, update
from shim.core.loop.record import OptimizerRecord, Stage
from shim.core.scaling import skips
from shim.core.update import adopted, torch_optim
from shim.core.update.fused_base import FusedOptimizer
from shim.core.update.plan import UpdatePlan


def step(
    record: OptimizerRecord, own_step: Callable[..., Any], is_standard: bool, caller: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Step `caller`, the optimizer or a wrapper of it. `is_standard`: `own_step` is torch's or ours, as is."""
    if record.stage in (Stage.UPDATING, Stage.IN_CLOSURE):  # a wrapper has reached the optimizer inside it
        return own_step(caller, *args, **kwargs)
    record.stage = Stage.UPDATING
    try:
        if (
            is_standard
            and len(args) + len(kwargs) <= 1
            and kwargs.keys() <= {"closure"}
            and _is_fusable(record, caller)
        ):
            loss = _fused_step(record, partial(own_step, caller), *args, **kwargs)
        elif any(map(closures.may_be_closure, (*args, *kwargs.values()))):
            loss = closures.step(record, partial(own_step, caller), args, kwargs)
        else:
            update.prepare(record)
            loss = _own_update(record, partial(own_step, caller, *args, **kwargs))
    except BaseException:
        was_too_early = record.stash.phase is not Phase.UNSCALED  # that is refused, and loses nothing
        record.stage = Stage.BETWEEN_STEPS if was_too_early else Stage.STEP_FAILED
        raise
    record.stage = Stage.BETWEEN_STEPS
    record.skips.finish_step()
    record.zeroing.forget_pass()
    record.sync.after_step()
    record.replicas.after_step()
    try:
        events.tell("after_step", record)
    finally:  # a warning may have been made an error
        _clear_master_grads(record)
    return loss


def fuses_stock(record: OptimizerRecord) -> bool:
    """Whether our kernels may stand in for torch's own. O0 is the baseline, and stays PyTorch's to the last bit."""
    return session.current.fuse_stock and record.policy.level != "O0"


def _is_fusable(record: OptimizerRecord, caller: Any) -> bool:
    if caller is not record.optimizer or hasattr(caller, "found_inf"):  # GradScaler is in charge of this step
        return False
    is_stock = type(caller) in torch_optim.CLASSES or adopted.update_of(caller) is not None
    return isinstance(caller, FusedOptimizer) or (is_stock and fuses_stock(record))


def _fused_step(record: OptimizerRecord, own_step: Callable[[], Any], closure: Callable[[], Any] | None = None) -> Any:
    """Update by our kernels, which obey the skip flag themselves and write the half weights as they go."""
    with torch.enable_grad():
        loss = None if closure is None else closures.call(record, closure)
    update.prepare(record)
    optimizer, table, master_grads = record.optimizer, record.table, record.master_grads
    skip = record.skips.skip_flag if record.skips.may_skip else None
    if skip is not None and skips.host_can_read(skip.device):
        if record.skips.skip_pending():
            return loss
        skip = None
    grads = master_grads.read()
    plan = UpdatePlan.over(table.parts, skip, master_grads=grads, master_factor=master_grads.pending_clip)
    if isinstance(optimizer, FusedOptimizer):
        run = optimizer.fused_update
    elif not table.has_repeats and torch_optim.covers(optimizer, plan, master_grads.hidden):
        run = partial(adopted.update_of(optimizer) or torch_optim.update, optimizer)
    else:
        _own_update(record, own_step)
        return loss
    with torch.no_grad():
        run(plan)
    record.sync.after_update(grads, fused=True)
    return loss


def _own_update(record: OptimizerRecord, own_step: Callable[[], Any]) -> Any:
    """Update by the optimizer's own code, unless the step is to be skipped."""
    if update.must_skip(record):
        return None
    record.master_grads.reveal()  # TorchScript and C++ read `.grad` without our hearing of it
    try:
        with casts.suspended(), contextlib.suppress(closures.Overflow):
            return own_step()
    finally:  # a step that fails may have got part of the way
        update.copy_down(record)


@contextlib.contextmanager
def keeping_master_grads(record: OptimizerRecord) -> Iterator[None]:
    """A step inside this leaves the gradients until its end, for hooks and proxies to read."""
    outer, record.clear_pending = record.clear_pending, False
    try:
        yield
    finally:
        pending, record.clear_pending = record.clear_pending, outer
        if pending:
            _clear_master_grads(record)


def _clear_master_grads(record: OptimizerRecord) -> None:
    """Many scripts only call `model.zero_grad()`, which does not reach the masters."""
    if record.clear_pending is None:
        record.master_grads.clear(keep=record.shared.after_step() if record.shared else frozenset())
    else:
        record.clear_pending = True
