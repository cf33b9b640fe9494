"""Preparing models and optimizers. Everything is checked before anything changes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shim.core import attach, masters, models, ranks, session
from shim.core.binding import Binding
from shim.core.policy import OptionError, Policy
from shim.core.scaler import Scaler, Scaling


def check(
    modules: Sequence[nn.Module],
    optimizers: Sequence[Any],
    policy: Policy,
    scaling: Scaling,
    loss_count: int,
    refuse: Callable[[str], None],
) -> None:
    for module in modules:
        models.check(module, policy, refuse, session.current.allow_half_models)
    if policy.masters and any(map(nn.parameter.is_lazy, parameters_of(optimizers))):
        raise OptionError(
            "An optimizer holds a parameter of a lazy module, which has no shape yet for its master weight. "
            "Run one forward pass before amp.initialize."
        )
    for optimizer in optimizers:
        if policy.masters:
            _check_inner_optimizers(attach.layers(optimizer))
        binding = attach.peek(optimizer)
        if binding is None:
            continue
        then = {**vars(binding.policy), **vars(binding.scalers[0].scaling), "num_losses": binding.loss_count}
        now = {**vars(policy), **vars(scaling), "num_losses": loss_count}
        if changes := [f"{name} {then[name]} then and {now[name]} now" for name in now if then[name] != now[name]]:
            raise OptionError(
                f"This {type(optimizer).__name__} was already initialized with other settings ({', '.join(changes)}). "
                "Pass the same settings, or build a new optimizer."
            )


def _check_inner_optimizers(layers: list[Any]) -> None:
    mine = set(map(id, parameters_of(layers[-1:])))
    for value in vars(layers[-1]).values():
        is_other = not isinstance(value, type) and attach.is_optimizer(value) and id(value) not in map(id, layers)
        if is_other and not mine.isdisjoint(map(id, parameters_of([value]))):
            raise OptionError(
                f"{type(layers[-1]).__name__} steps through a {type(value).__name__} with parameter groups of its own, "
                "which master weights would not reach. Use O1 or O4 with it."
            )


def prepare(
    modules: Sequence[nn.Module], optimizers: Sequence[Any], policy: Policy, scaling: Scaling, loss_count: int
) -> tuple[list[Binding], bool]:
    """Returns the optimizers' bindings, and whether this call made fresh scalers."""
    state = session.current
    ranks.watch_for_wrappers()
    cast: list[Tensor] = []

    def on_cast(weight: Tensor, unrounded: Tensor) -> None:
        if policy.masters:
            masters.remember(weight, unrounded)
            cast.append(weight)

    for module in modules:
        models.prepare(module, policy, on_cast)
        state.models.add(module)

    fresh = not state.scalers or any(attach.peek(optimizer) is None for optimizer in optimizers)
    if fresh:
        device = _home(modules, optimizers)
        scalers = [Scaler(scaling, loss_id, device) for loss_id in range(loss_count)]
        for binding in state.bindings:
            if binding.scalers[0].scaling == scaling and binding.loss_count <= loss_count:
                binding.scalers = scalers
        state.policy, state.enabled, state.scalers = policy, True, scalers
    bindings = [attach.bind(optimizer, policy, state.scalers) for optimizer in optimizers]
    for binding in bindings:
        binding.refresh_groups()
    for weight in cast:
        masters.park(weight)
    return bindings, fresh


def bypass(optimizers: Sequence[Any], policy: Policy) -> None:
    """`enabled=False`: leave these optimizers as they are, now and in `scale_loss`."""
    state = session.current
    new = [optimizer for optimizer in optimizers if attach.peek(optimizer) is None]
    state.bypassed.update(layer for optimizer in new for layer in attach.layers(optimizer))
    if new or state.policy is None:
        state.policy, state.enabled, state.scalers = policy, False, []


def parameters_of(optimizers: Sequence[Any]) -> list[Tensor]:
    return [param for optimizer in optimizers for group in optimizer.param_groups for param in group["params"]]


def _home(modules: Sequence[nn.Module], optimizers: Sequence[Any]) -> torch.device:
    params = parameters_of(optimizers) or [param for module in modules for param in module.parameters()]
    return params[0].device if params and not params[0].is_meta else torch.device("cpu")
