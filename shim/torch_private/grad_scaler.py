"""GradScaler's internals: how it leaves unscaling and skipping to an optimizer."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler, OptState


def handed_over(optimizer: Any, scaler: GradScaler | None) -> tuple[Tensor | None, Tensor | None]:
    """The scale that is still on the optimizer's gradients, and a scalar that is not 0 if they overflowed.

    `scaler.step` leaves both on an optimizer that has asked for them. Older code passes the `scaler` itself.
    """
    if scaler is None or not scaler.is_enabled():
        return getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    state = scaler._per_optimizer_states[id(optimizer)]
    if state["stage"] is OptState.READY:
        scaler._check_inf_per_device(optimizer)
    scale: Any = scaler._get_scale_async()
    found_inf = sum((found.to(scale.device) for found in state["found_inf_per_device"].values()), scale.new_zeros(()))
    return None if state["stage"] is OptState.UNSCALED else scale, found_inf


class NeedsUnscaledGrads:
    """For a wrapper that lends out its optimizer's attributes: GradScaler must not leave the unscaling to it."""

    _step_supports_amp_scaling = False
