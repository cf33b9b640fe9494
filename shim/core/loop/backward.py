"""A scaled backward pass: set aside, scale, yield, unscale, agree with the other ranks, update the scale."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shim import kernels
from shim.core import events, session, tensor_lists
from shim.core.grads.stash import Phase
from shim.core.grads.unscale import unscaled_copies
from shim.core.loop import block, closures, upkeep
from shim.core.loop.backward_thread import BackwardThread
from shim.core.loop.record import OptimizerRecord
from shim.core.replicas import ddp
from shim.core.scaling.scaler import LossScaler
from shim.core.weights import masters

events.add(BackwardThread())


@contextlib.contextmanager
def scaled(
    loss: Tensor,
    scaler: LossScaler,
    records: Sequence[OptimizerRecord],
    models: Sequence[nn.Module],
    delay_unscale: bool,
    delay_overflow_check: bool,
) -> Iterator[Tensor]:
    """Yield the scaled loss, and unscale on the way out. If the block fails, nothing of it remains."""
    loss, phases = loss.float(), block.phases(records, models)
    if Phase.IN_BLOCK in phases:
        raise RuntimeError(
            "amp.scale_loss was entered inside another block for the same optimizer or model. "
            "Run the blocks one after the other, or add the losses up."
        )
    if _needs_no_scaling(scaler, records) and Phase.DELAYED not in phases:
        for record in records:
            upkeep.follow_sharding(record)
        backward = events.BackwardPass(loss, loss, 1.0, records, models)
        with events.around_pass(backward):
            yield loss
            events.tell("backward_done", backward)
        return

    for record in records:
        upkeep.before_pass(record)
        upkeep.drop_stale_grads(record)
    scale, summary = _scale_for(scaler, loss, records), _summary(loss)
    models = models or block.unowned_models_of(loss, records)
    backward = events.BackwardPass(loss, loss * scale.to(loss.device), scale, records, models, delay_unscale)
    # A generator's pass also writes to its discriminator's gradients.
    with upkeep.writing_half_grads(session.current.records_of_thread(but=records)), events.around_pass(backward):
        with block.Block(backward, scaler, scale) as gradients:
            yield backward.scaled_loss
            events.tell("backward_done", backward)
            backward.delayed |= any(record.sharding.keeps_grads_back() for record in records)
            if backward.delayed:
                return gradients.keep_scaled()
            gradients.unscale()
        _conclude(scaler, summary, records, update=not delay_overflow_check)
    for record in records:
        closures.after_pass(record)


def grad(
    loss: Tensor, inputs: Sequence[Any], scaler: LossScaler, records: Sequence[OptimizerRecord], options: dict[str, Any]
) -> tuple[Any, ...]:
    """`torch.autograd.grad` of the scaled loss, unscaled. A master among the inputs stands for its weight."""
    loss, inputs = loss.float(), list(map(masters.weight_of, inputs))
    for record in records:
        upkeep.before_pass(record)
    scale = _scale_for(scaler, loss, records)
    grads: list[Any] = []
    backward = events.BackwardPass(loss, loss * scale.to(loss.device), scale, records, returned=(inputs, grads))
    with events.around_pass(backward):
        grads += torch.autograd.grad(backward.scaled_loss, inputs, **options)
        events.tell("backward_done", backward)
        kernels.clear_flag(scaler.overflow)
        results = iter(unscaled_copies(tensor_lists.drop_none_rows(grads)[0], scale, scaler.overflow))
        if not _needs_no_scaling(scaler, records):
            _conclude(scaler, _summary(loss), records)
    return tuple(None if grad is None else next(results) for grad in grads)


def _needs_no_scaling(scaler: LossScaler, records: Sequence[OptimizerRecord]) -> bool:
    return scaler.static_value == 1 and not any(record.policy.masters for record in records)


def _scale_for(scaler: LossScaler, loss: Tensor, records: Sequence[OptimizerRecord]) -> Tensor:
    held = [scale for record in records if (scale := record.stash.held_scale(scaler)) is not None]
    if any(scale is not held[0] for scale in held):
        raise RuntimeError(
            "These optimizers of sharded models began to accumulate scaled gradients in separate amp.scale_loss "
            "blocks, so their scales may differ. Pass them together to every block of the step."
        )
    return held[0] if held else scaler.snapshot(records[0].table.device if records else loss.device)


def _summary(loss: Tensor) -> Tensor:
    return loss.detach() if loss.numel() == 1 else loss.detach().sum()


def _conclude(scaler: LossScaler, loss: Tensor, records: Sequence[OptimizerRecord], update: bool = True) -> None:
    """Act on the overflow flag, in agreement with the other ranks."""
    groups: dict[Any, torch.device] = {}
    for record in records if scaler.dynamic else ():
        groups |= dict.fromkeys(record.replicas.groups(), scaler.scale.device) | record.sharding.groups
    if groups:
        loss = ddp.agree(groups, scaler, loss)
    if update:
        earlier = [record.skips.may_skip for record in records]
        for record in records:  # first, so that an interruption can't hide a mark
            record.skips.may_skip |= scaler.dynamic
        if not scaler.update(loss, [record.skips.slots for record in records]):
            for record, may_skip in zip(records, earlier, strict=True):
                record.skips.may_skip = may_skip
