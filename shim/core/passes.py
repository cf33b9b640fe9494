"""One scaled backward pass, over the parameters of some optimizers and perhaps of a model."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shim import kernels
from shim.core import bulk, masters, ranks, recording, session
from shim.core.binding import Binding
from shim.core.gradients import Gradients, Phase
from shim.core.scaler import Scaler
from shim.core.unscaling import unscaled_copies

_of_models: weakref.WeakKeyDictionary[nn.Module, Gradients] = weakref.WeakKeyDictionary()


def is_inert(scaler: Scaler, bindings: Sequence[Binding]) -> bool:
    """A static scale of 1 without masters: there is nothing to do."""
    return scaler.fixed == 1 and not any(binding.policy.masters for binding in bindings)


def _summary(loss: Tensor) -> Tensor:
    return loss.detach() if loss.numel() == 1 else loss.detach().sum()


def _conclude(scaler: Scaler, loss: Tensor, bindings: Sequence[Binding], update: bool = True) -> None:
    """Act on the overflow flag, in agreement with the other ranks."""
    if scaler.dynamic and (groups := [group for binding in bindings for group in binding.ranks.groups()]):
        loss = ranks.agree(groups, scaler, loss)
    if update:
        for binding in bindings:
            binding.ledger.at_risk |= scaler.dynamic
        scaler.update(loss, [binding.ledger.slots for binding in bindings])


def _leaves(model: nn.Module) -> list[Tensor]:
    """The model's parameters, and the plain tensors that it trains, such as DARTS's architecture weights."""
    found: list[Any] = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        for value in vars(module).values():
            found += value if isinstance(value, list | tuple) else (value,)
    return list({id(t): t for t in found if isinstance(t, Tensor) and t.requires_grad and t.is_leaf}.values())


def _open(
    bindings: Sequence[Binding], models: Sequence[nn.Module], scaler: Scaler, scale: Tensor, opened: list[Gradients]
) -> None:
    """Each parameter goes to the first that has it, so that it is unscaled once."""
    taken: set[int] = set()
    for binding in bindings:
        weights, mastered, direct = binding.roster.weights, binding.roster.masters, binding.roster.direct
        if taken and not taken.isdisjoint(bulk.ids(weights + direct)):
            mastered = [master for weight, master in zip(weights, mastered, strict=True) if id(weight) not in taken]
            weights, direct = ([p for p in params if id(p) not in taken] for params in (weights, direct))
        if models or len(bindings) > 1:
            taken.update(bulk.ids(weights + direct))
        opened.append(binding.gradients)
        binding.gradients.open(weights, mastered, direct, scaler, scale)
        binding.ranks.before_backward(binding.gradients)
    for model in models:
        direct = [p for p in _leaves(model) if id(p) not in taken]
        taken.update(bulk.ids(direct))
        opened.append(_of_models.setdefault(model, Gradients()))
        opened[-1].open([], [], direct, scaler, scale)


def _show(loss: Tensor, scale: float | Tensor, bindings: Sequence[Binding], models: Sequence[nn.Module]) -> None:
    for observer in session.current.observers:
        params = [param for binding in bindings for param in binding.roster.weights + binding.roster.direct]
        params += [leaf for model in models for leaf in _leaves(model)]
        observer(loss, scale, params, bulk.grads(params))


@contextlib.contextmanager
def scaled(
    loss: Tensor,
    scaler: Scaler,
    bindings: Sequence[Binding],
    models: Sequence[nn.Module],
    delay_unscale: bool,
    delay_overflow_check: bool,
) -> Iterator[Tensor]:
    """Yield the scaled loss, and unscale on the way out. If the block fails, nothing of it remains."""
    busy = [binding.gradients for binding in bindings] + [_of_models[m] for m in models if m in _of_models]
    if any(gradients.phase is Phase.IN_BLOCK for gradients in busy):
        raise RuntimeError(
            "amp.scale_loss was entered inside another block for the same optimizer or model. "
            "Run the blocks one after the other, or add the losses up."
        )
    loss = loss.float()
    for binding in bindings:
        recording.note(binding.optimizer)
        if recording.capturing(binding.roster.device):
            recording.pin(binding, bulk.present_grads(binding.roster.weights + binding.roster.direct))
    others = [other for other in session.current.bindings if other not in bindings]
    for other in others:
        other.halves.visited = True
    if is_inert(scaler, bindings) and not any(gradients.phase is Phase.DELAYED for gradients in busy):
        yield loss
        _show(loss, 1.0, bindings, models)
        return
    for binding in bindings:
        binding.before_pass()
    # This block may add to their half gradients, as a generator's does to its discriminator's. That is no mistake.
    bystanders = [other for other in others if other.halves.awaits_step and other.gradients.phase is not Phase.DELAYED]
    for other in bystanders:
        other.drop_abandoned_grads()
        other.halves.look(other.roster)
    scale, revision = scaler.snapshot(bindings[0].roster.device if bindings else loss.device), scaler.revision
    summary = _summary(loss)
    opened: list[Gradients] = []
    try:
        _open(bindings, models, scaler, scale, opened)
        scaled_loss = loss * scale.to(loss.device)
        with contextlib.ExitStack() as watches:
            if scaler.fixed != 1 and not models:
                late_is_harmful = not (delay_unscale or bindings[0].policy.masters)
                watches.enter_context(bindings[0].backwards.over(loss, scaled_loss, late_is_harmful))
                for other in [other for other in others if other.is_left_out]:
                    watches.enter_context(other.strays.over(other.roster.direct))
            yield scaled_loss
        _show(loss, scale, bindings, models)
        if delay_unscale:
            for gradients in opened:
                gradients.delay(scaler, revision, scale)
            return
        kernels.clear_flag(scaler.overflow)
        for binding in bindings:
            binding.end_pass(scale, scaler.overflow)
        for gradients in opened[len(bindings) :]:
            gradients.close(scale, scaler.overflow, None)
    except BaseException:
        for gradients in opened:
            gradients.abandon()
        for binding in bindings:
            binding.halves.after_failed_pass(binding.roster)
        raise
    finally:
        for other in bystanders:
            other.halves.accept(other.roster)
    _conclude(scaler, summary, bindings, update=not delay_overflow_check)


def grad(
    loss: Tensor, inputs: Sequence[Any], scaler: Scaler, bindings: Sequence[Binding], options: dict[str, Any]
) -> tuple[Any, ...]:
    """`torch.autograd.grad` of the scaled loss, unscaled. A master among the inputs stands for its weight."""
    inputs = [item.weight() if isinstance(item, masters.Master) else item for item in inputs]
    loss = loss.float()
    for binding in bindings:
        recording.note(binding.optimizer)
        binding.meet_ranks()
    scale = scaler.snapshot(bindings[0].roster.device if bindings else loss.device)
    grads = list(torch.autograd.grad(loss * scale.to(loss.device), inputs, **options))
    for observer in session.current.observers:
        observer(loss, scale, inputs, grads)
    kernels.clear_flag(scaler.overflow)
    results = iter(unscaled_copies(bulk.where_present(grads)[0], scale, scaler.overflow))
    if not is_inert(scaler, bindings):
        _conclude(scaler, _summary(loss), bindings)
    return tuple(None if grad is None else next(results) for grad in grads)
