"""The loss scale. Its state stays on the device, and is read only when Python asks for a value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from shim import kernels
from shim.core.policy import OptionError, positive_scale
from shim.kernels.settings import Counter, ScaleSettings

INITIAL = 2.0**16
WINDOW = 2000
FLOOR = 2.0**-24  # without min_loss_scale


@dataclass(frozen=True)
class Scaling:
    """The settings that one call's scalers share."""

    loss_scale: float | Literal["dynamic"]
    minimum: float | None
    maximum: float

    @classmethod
    def checked(cls, loss_scale: float | Literal["dynamic"], minimum: Any, maximum: Any) -> Scaling:
        lowest = None if minimum is None else positive_scale("min_loss_scale", minimum)
        highest = 2.0**127 if maximum in (None, math.inf) else positive_scale("max_loss_scale", maximum)
        if loss_scale == "dynamic" and lowest is not None and lowest > highest:
            raise OptionError(f"min_loss_scale={minimum!r} is above max_loss_scale={maximum!r}. Lower the first.")
        return cls(loss_scale, lowest, highest)


class Scaler:
    """A static or a dynamic scale for one loss."""

    def __init__(self, scaling: Scaling, loss_id: int, device: torch.device) -> None:
        self.scaling = scaling
        #: A static scale's value, which the host always knows. None for a dynamic one.
        self.fixed = None if scaling.loss_scale == "dynamic" else float(scaling.loss_scale)
        floor = scaling.minimum or min(FLOOR, scaling.maximum)
        neutral = scaling.minimum or min(1.0, scaling.maximum)
        self.settings = ScaleSettings(self.fixed is None, WINDOW, floor, scaling.maximum, neutral, loss_id)
        self.scale = torch.full((), self.fixed or min(INITIAL, scaling.maximum), dtype=torch.float32, device=device)
        self.counters = torch.zeros(len(Counter), dtype=torch.int32, device=device)
        self.overflow = torch.zeros(1, dtype=torch.int32, device=device)  #: set by the latest pass
        self.revision = 0  #: changes whenever the scale may have

    @property
    def dynamic(self) -> bool:
        return self.fixed is None

    @property
    def value(self) -> float:
        return self.fixed or self.scale.item()

    @value.setter
    def value(self, value: float) -> None:
        value = positive_scale("loss_scale", value)
        self.scale.fill_(value)
        self.counters[Counter.BOTTOMED].zero_()
        self.revision += 1
        if not self.dynamic:
            self.fixed = value

    @property
    def clean_passes(self) -> int:
        return int(self.counters[Counter.CLEAN])

    @clean_passes.setter
    def clean_passes(self, count: int) -> None:
        self.counters[Counter.CLEAN].fill_(count)

    def snapshot(self, device: torch.device) -> Tensor:
        """The scale for one pass, which later updates leave alone. The scaler moves to the gradients' device."""
        if self.scale.device != device:
            self.scale, self.counters, self.overflow = (
                t.to(device) for t in (self.scale, self.counters, self.overflow)
            )
        return self.scale.clone()

    def adopt(self, scale: Tensor, counters: Tensor) -> None:
        """Take over another rank's state, without waiting for the device."""
        self.scale.copy_(scale)
        self.counters.copy_(counters)
        self.revision += 1

    def update(self, loss: Tensor | None = None, ledgers: Sequence[Tensor] = ()) -> None:
        """End a pass by what `overflow` holds. `loss` is a float32 scalar."""
        loss = torch.zeros_like(self.scale) if loss is None else loss
        kernels.update_scale(self.scale, self.counters, self.overflow, loss, ledgers, self.settings)
        self.revision += self.dynamic
