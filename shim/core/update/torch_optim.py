"""torch.optim's SGD, Adam and AdamW, stepped by our kernels on their own state."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from shim import kernels
from shim.core import tensor_lists
from shim.core.update import rules
from shim.core.update.plan import UpdatePlan
from shim.core.update.state import state_columns
from shim.torch_private import versions

CLASSES = (SGD, Adam, AdamW)
UNCOVERED = ("amsgrad", "maximize", "differentiable")


def covers(optimizer: Optimizer, step: UpdatePlan, masters_dense: bool) -> bool:
    """Whether our kernels would compute what this optimizer's own step would."""
    if any(group.get(option) for group in optimizer.param_groups for option in UNCOVERED):
        return False
    return all(
        kernels.is_batched(batch.params[0].device)
        and ((masters_dense and batch.half_weights is not None) or tensor_lists.all_dense(batch.grads))
        and (batch.half_weights is not None or tensor_lists.dtypes(batch.params) == {torch.float32})
        for batches in step.batches
        for batch in batches
    )


def _adam_settings(optimizer: Optimizer, group: dict[str, Any]) -> kernels.AdamSettings:
    settings = rules.adam_settings(group, versions.decouples_decay(optimizer, group))
    return settings._replace(step=1, bias_correction=True, grad_averaging=True)  # torch has no such options


def update(optimizer: Optimizer, step: UpdatePlan) -> None:
    if type(optimizer) is SGD:
        rules.sgd(optimizer, step)
        return
    for _, batch, settings in step.each(optimizer, partial(_adam_settings, optimizer)):
        means, variances, steps = state_columns(optimizer, batch.params, ["exp_avg", "exp_avg_sq"], {"step": 0})
        kernels.adam(
            batch.grads, batch.weights, means, variances, batch.half_weights, steps, settings, step.skip, batch.factor
        )
        kernels.count(steps, step.skip)  # last, so that the GPU is busy while the host reads these


def export(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A state dict hook: leave the state as plain PyTorch would have, with Adam's step counts on the host."""
    rules.drop_unused_momentum(saved)
    for group in saved["param_groups"]:
        if not (group.get("capturable") or group.get("fused")):
            for key in group["params"]:
                state = saved["state"].get(key, {})
                if isinstance(state.get("step"), torch.Tensor) and not state["step"].is_cpu:
                    saved["state"][key] = {**state, "step": state["step"].to("cpu")}
