"""torch.optim's SGD, Adam and AdamW, stepped by our kernels on their own state."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import SGD, Adam, AdamW, Optimizer

from shim import kernels
from shim.core import bulk, updates
from shim.core.updates import Step

CLASSES = (SGD, Adam, AdamW)
UNCOVERED = ("amsgrad", "maximize", "differentiable")


def covers(optimizer: Optimizer, step: Step, masters_dense: bool) -> bool:
    """Whether our kernels would compute what this optimizer's own step would."""
    if any(group.get(option) for group in optimizer.param_groups for option in UNCOVERED):
        return False
    return all(
        kernels.is_native(batch.params[0].device)
        and ((masters_dense and batch.copies is not None) or bulk.all_dense(batch.grads))
        and (batch.copies is not None or bulk.dtypes(batch.params) == {torch.float32})
        for batches in step.batches
        for batch in batches
    )


def _adam_settings(group: dict[str, Any]) -> kernels.AdamSettings:
    settings = updates.adam_settings(group, group["decoupled_weight_decay"])
    return settings._replace(step=1, bias_correction=True, grad_averaging=True)  # torch has no such options


def update(optimizer: Optimizer, step: Step) -> None:
    if type(optimizer) is SGD:
        updates.sgd(optimizer, step)
        return
    for _, batch, settings in step.each(optimizer, _adam_settings):
        means, variances, steps = updates.state_columns(optimizer, batch.params, ["exp_avg", "exp_avg_sq"], {"step": 0})
        kernels.adam(
            batch.grads, batch.params, means, variances, batch.copies, steps, settings, step.skip, batch.factor
        )
        kernels.count(steps, step.skip)  # last, so that the GPU is busy while the host reads these


def export(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """A state dict hook: leave the state as plain PyTorch would have, with Adam's step counts on the host."""
    updates.drop_unused_momentum(saved)
    for group in saved["param_groups"]:
        if not (group.get("capturable") or group.get("fused")):
            for key in group["params"]:
                state = saved["state"].get(key, {})
                if isinstance(state.get("step"), torch.Tensor) and not state["step"].is_cpu:
                    saved["state"][key] = {**state, "step": state["step"].to("cpu")}
