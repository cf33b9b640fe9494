"""The update rules that other libraries' optimizers share with the fused ones."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from shim import kernels
from shim.core import tensor_lists
from shim.core.update.plan import KernelArgs, UpdatePlan
from shim.core.update.state import as_scalar, state_columns
from shim.core.update.step_count import DeviceStepCount

# Momentum buffer -> steps taken on it. With dampening the first step is special, and only the device knows which
# that is: the host also makes buffers for steps that turn out to be skipped.
_momentum_steps = WeakIdKeyDictionary()


def sgd(optimizer: Optimizer, step: UpdatePlan, decay_after_momentum: bool = False) -> None:
    """torch.optim.SGD's step, on its state."""

    def read(group: dict[str, Any]) -> kernels.SgdSettings:
        options = (group[name] for name in ("lr", "momentum", "dampening", "weight_decay", "nesterov"))
        return kernels.SgdSettings(*options, decay_after_momentum)  # type: ignore[call-arg]

    for group, batch, settings in step.each(optimizer, read):
        buffers = counters = None
        if group["momentum"]:
            state = optimizer.state
            new = [p for p in batch.params if state[p].get("momentum_buffer") is None] if group["dampening"] else []
            (buffers,) = state_columns(optimizer, batch.params, ["momentum_buffer"])
            for param in new:
                _momentum_steps[state[param]["momentum_buffer"]] = as_scalar(0, param.device)
            if group["dampening"]:
                counters = [_momentum_steps.get(state[param]["momentum_buffer"]) for param in batch.params]
                kernels.count(tensor_lists.drop_none_rows(counters)[0], step.skip)
        kernels.sgd(
            batch.grads, batch.weights, buffers, batch.half_weights, counters, settings, step.skip, batch.factor
        )


def drop_unused_momentum(saved: dict[str, Any]) -> None:
    """Take out of a state dict the buffers on which every step so far was skipped."""
    for key, state in list(saved["state"].items()):
        buffer = state.get("momentum_buffer") if isinstance(state, dict) else None
        if buffer is not None and (steps := _momentum_steps.get(buffer)) is not None and not steps:
            del saved["state"][key]


def adam_settings(group: dict[str, Any], decoupled: int) -> kernels.AdamSettings:
    beta1, beta2 = group["betas"]
    switches = bool(decoupled), bool(group.get("bias_correction", True)), bool(group.get("grad_averaging", True))
    return kernels.AdamSettings(group["lr"], 1 - beta1, 1 - beta2, group["eps"], group["weight_decay"], *switches)


def early_adam(
    optimizer: Optimizer, step: UpdatePlan, read: Callable[[dict[str, Any]], kernels.EarlyAdamSettings]
) -> None:
    """The step of transformers' AdamW and of Apex's FusedAdam of 2019, on their state: a count for each parameter."""
    for _, batch, settings in step.each(optimizer, read):
        means, variances, counts = state_columns(optimizer, batch.params, ["exp_avg", "exp_avg_sq"], counts=["step"])
        steps = list(map(attrgetter("tensor"), counts))
        kernels.early_adam(
            batch.grads, batch.weights, means, variances, batch.half_weights, steps, settings, step.skip, batch.factor
        )
        kernels.count(steps, step.skip)


def early_adam_settings(
    group: dict[str, Any], bias_correction: bool, eps_inside_sqrt: bool = False, decay_after_update: bool = False
) -> kernels.EarlyAdamSettings:
    beta1, beta2 = group["betas"]
    numbers = group["lr"], 1 - beta1, 1 - beta2, group["eps"], group["weight_decay"]
    return kernels.EarlyAdamSettings(*numbers, bool(bias_correction), eps_inside_sqrt, decay_after_update, step=1)


def export_step_counts(saved: dict[str, Any]) -> None:
    """Make the parameters' counts in a state dict the plain ints that they stand for."""
    for key, state in saved["state"].items():
        if isinstance(state, dict) and isinstance(state.get("step"), DeviceStepCount):
            saved["state"][key] = {**state, "step": int(state["step"])}


def with_factor(batch: KernelArgs, factor: Tensor) -> KernelArgs:
    """The batch, with its gradients to be multiplied by `factor` as well."""
    return batch._replace(factor=factor if batch.factor is None else factor * batch.factor.to(factor.device))
