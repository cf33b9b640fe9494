"""Preparing models and optimizers. Everything is checked before anything changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from shim.core import session
from shim.core.loop import takeover, upkeep
from shim.core.loop.record import OptimizerRecord, find, is_optimizer, wrapper_chain
from shim.core.model import prepare as models
from shim.core.policy import OptionError, Policy, ScalePolicy
from shim.core.replicas import ddp, deepspeed, sharded, shards
from shim.core.scaling import handover
from shim.core.weights import masters


def check(
    modules: Sequence[nn.Module],
    optimizers: Sequence[Any],
    policy: Policy,
    scaling: ScalePolicy,
    loss_count: int,
    refuse: Callable[[str], None],
) -> None:
    deepspeed.check(policy, scaling)
    if any(map(sharded.is_sharded, modules)) or shards.any_sharded(parameters_of(optimizers)):
        sharded.require_float32_weights(policy)
    for module in modules:
        models.check(module, policy, refuse, session.current.allow_half_models)
    if policy.masters and any(map(nn.parameter.is_lazy, parameters_of(optimizers))):
        raise OptionError(
            "An optimizer holds a parameter of a lazy module, which has no shape yet for its master weight. "
            "Run one forward pass before amp.initialize."
        )
    for optimizer in optimizers:
        if policy.masters:
            _check_inner_optimizers(wrapper_chain(optimizer))
        record = find(optimizer)
        if record is None:
            continue
        then = {**vars(record.policy), **vars(record.scalers[0].scaling), "num_losses": record.loss_count}
        now = {**vars(policy), **vars(scaling), "num_losses": loss_count}
        if changes := [f"{name} {then[name]} then and {now[name]} now" for name in now if then[name] != now[name]]:
            raise OptionError(
                f"This {type(optimizer).__name__} was already initialized with other settings ({', '.join(changes)}). "
                "Pass the same settings, or call amp.restore(model, optimizer) first."
            )


def _check_inner_optimizers(layers: list[Any]) -> None:
    mine = set(map(id, parameters_of(layers[-1:])))
    for value in vars(layers[-1]).values():
        is_other = not isinstance(value, type) and is_optimizer(value) and id(value) not in map(id, layers)
        if is_other and not mine.isdisjoint(map(id, parameters_of([value]))):
            raise OptionError(
                f"{type(layers[-1]).__name__} steps through a {type(value).__name__} with parameter groups of its own, "
                "which master weights would not reach. Use O1 or O4 with it."
            )


def prepare(
    modules: Sequence[nn.Module], optimizers: Sequence[Any], policy: Policy, scaling: ScalePolicy, loss_count: int
) -> tuple[list[OptimizerRecord], bool]:
    """Returns the optimizers' records, and whether this call made fresh scalers."""
    state = session.current
    if policy.masters or scaling.loss_scale == "dynamic":
        ddp.watch_for_wrappers.apply()
    cast: list[Tensor] = []

    def on_cast(weight: Tensor, unrounded: Tensor) -> None:
        if policy.masters:
            masters.remember(weight, unrounded)
            cast.append(weight)

    for module in modules:
        models.prepare(module, policy, on_cast)
        state.models.add(module)

    fresh = not state.scalers or any(find(optimizer) is None for optimizer in optimizers)
    if fresh:
        params = parameters_of(optimizers) or [param for module in modules for param in module.parameters()]
        _make_scalers(list(map(masters.weight_of, params)), scaling, loss_count)
        state.policy = policy
    state.enabled = True
    records = [takeover.take_over(optimizer, policy, state.scalers) for optimizer in optimizers]
    for record in records:
        upkeep.follow_groups(record)
        record.membership = sharded.Membership(modules, record.table.trained_ids)
        record.replicas.reduced_later |= deepspeed.calling_engine() is not None
    for weight in cast:
        masters.move_to_host(weight)
    return records, fresh


def _make_scalers(params: list[Tensor], scaling: ScalePolicy, loss_count: int) -> None:
    """Optimizers that have had no pass move to them: scripts initialize a generator and a discriminator apart."""
    scalers = handover.fresh_scalers(params, scaling, loss_count)
    for record in session.current.records_of_thread():
        if not record.sync.started and record.scalers[0].scaling == scaling and record.loss_count <= loss_count:
            record.scalers = scalers
    session.current.use(scalers)


def bypass(optimizers: Sequence[Any], policy: Policy) -> None:
    """`enabled=False`: leave these optimizers as they are, now and in `scale_loss`."""
    state = session.current
    for optimizer in optimizers:
        for layer in wrapper_chain(optimizer) if find(optimizer) is None else ():
            state.bypassed.add(layer)
    if state.policy is None or (optimizers and not any(state.records)):
        state.use([])
        state.policy, state.enabled = policy, False


def parameters_of(optimizers: Sequence[Any]) -> list[Tensor]:
    return [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]
