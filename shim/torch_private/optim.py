"""Optimizer internals: the wrappers that torch and its schedulers put round `step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import optimizer as _optimizer


def allow_foreach(tensor_type: Any) -> None:
    """Let torch's optimizers keep their multi-tensor path for a Parameter subclass."""
    _optimizer._foreach_supported_types.append(tensor_type)


def with_step_hooks(step: Callable[..., Any]) -> Callable[..., Any]:
    """`step(optimizer, ...)` between that optimizer's step hooks, under its profiler label."""
    return _optimizer.Optimizer.profile_hook_step(step)


def takes_hooks(optimizer: Any) -> bool:
    """Wrappers often derive from Optimizer without running its constructor."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def has_post_hooks(optimizer: _optimizer.Optimizer) -> bool:
    return bool(optimizer._optimizer_step_post_hooks or _optimizer._global_optimizer_post_hooks)


def is_observed(optimizer: _optimizer.Optimizer) -> bool:
    """Whether a hook or a profiler would notice if `with_step_hooks` were left out."""
    has_pre_hooks = bool(optimizer._optimizer_step_pre_hooks or _optimizer._global_optimizer_pre_hooks)
    return has_pre_hooks or has_post_hooks(optimizer) or torch.autograd._profiler_enabled()


def bare_step(optimizer: Any) -> Callable[..., Any] | None:
    """The class's `step` without torch's hooks. None if it has none, or if more than a scheduler has replaced it."""
    hooked = getattr(type(optimizer), "step", None)
    current = vars(optimizer).get("step", hooked)
    if current is not hooked and hasattr(current, "_wrapped_by_lr_sched"):
        current = getattr(current, "__wrapped__", None)
    if current is hooked and hasattr(hooked, "hooked") and takes_hooks(optimizer):
        return hooked.__wrapped__  # type: ignore[union-attr]
    return None


def reports_to_schedulers(step: Any) -> Any:
    """Mark a `step` that calls `note_step` itself, so that schedulers neither wrap it nor warn about it."""
    step._wrapped_by_lr_sched = True
    return step


def note_step(optimizer: Any) -> None:
    optimizer._opt_called = True


def accept_grad_scaler(optimizer: Any) -> None:
    """Have GradScaler hand over `grad_scale` and `found_inf`, instead of unscaling and waiting for the device."""
    optimizer._step_supports_amp_scaling = True
