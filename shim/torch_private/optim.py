"""Optimizer internals: the wrappers that torch and its schedulers put round `step`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import optimizer as _optimizer

from shim.torch_private import versions


def allow_foreach(undo: ExitStack, *tensor_types: Any) -> None:
    """Let torch's optimizers keep their multi-tensor path for these Parameter subclasses."""
    for tensor_type in tensor_types:
        _optimizer._foreach_supported_types.append(tensor_type)
        undo.callback(_optimizer._foreach_supported_types.remove, tensor_type)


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


_HOOK_WRAPPER = with_step_hooks(lambda: None).__code__


def without_step_hooks(step: Any) -> Callable[..., Any]:
    """What torch wrapped in its step hooks. `step` itself if that wrapper is not the outermost."""
    return step.__wrapped__ if getattr(step, "__code__", None) is _HOOK_WRAPPER else step


def only_scheduled(optimizer: Any) -> bool:
    """Whether the instance's `step` is just a scheduler's counter round that of its class."""
    return versions.under_scheduler(vars(optimizer).get("step")) is type(optimizer).step


def is_defined_by(function: Any, *modules: str) -> bool:
    """Whether a function and its decorators are all from these modules or packages. A patch may copy `__module__`."""
    home = getattr(function, "__globals__", {}).get("__name__", "")
    inner = getattr(function, "__wrapped__", None)
    if inner is None:
        return home.startswith(modules)
    return home.startswith(("torch.", *modules)) and is_defined_by(inner, *modules)


def reports_to_schedulers(step: Any) -> Any:
    """Mark a `step` that calls `note_step` itself, so that schedulers neither wrap it nor warn about it."""
    step._wrapped_by_lr_sched = True
    return step


def note_step(optimizer: Any) -> None:
    optimizer._opt_called = True


def accept_grad_scaler(optimizer: Any) -> None:
    """Have GradScaler hand over `grad_scale` and `found_inf`, instead of unscaling and waiting for the device."""
    optimizer._step_supports_amp_scaling = True
