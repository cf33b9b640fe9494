"""The loss scale. Its state stays on the device, and is read only when Python asks for a value."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from shim import kernels
from shim.core.policy import ScalePolicy, positive_scale
from shim.kernels.settings import Counter, ScaleSettings

INITIAL = 2.0**16
WINDOW = 2000
FLOOR = 2.0**-24  # without min_loss_scale


class LossScaler:
    """A static or a dynamic scale for one loss."""

    def __init__(self, scaling: ScalePolicy, loss_id: int, device: torch.device) -> None:
        self.scaling = scaling
        #: A static scale's value, which the host always knows. None for a dynamic one.
        self.static_value = None if scaling.loss_scale == "dynamic" else float(scaling.loss_scale)
        floor = scaling.minimum or min(FLOOR, scaling.maximum)
        nan_floor = scaling.minimum or min(1.0, scaling.maximum)
        self.settings = ScaleSettings(self.dynamic, WINDOW, floor, scaling.maximum, nan_floor, loss_id)
        self.initial = self.static_value or min(INITIAL, scaling.maximum)
        self.scale = torch.full((), self.initial, dtype=torch.float32, device=device)
        self.counters = torch.zeros(len(Counter), dtype=torch.int32, device=device)
        self.passes = 0  #: since the scale was `initial`
        self.revision = 0  #: changes whenever the scale may have
        self._overflows: dict[int, Tensor] = {}  # by thread

    @property
    def dynamic(self) -> bool:
        return self.static_value is None

    @property
    def overflow(self) -> Tensor:
        """An int32 flag that this thread's latest pass set. Optimizers in other threads may share the scale."""
        flag = self._overflows.get(threading.get_ident())
        if flag is None:
            flag = self.overflow = self.counters.new_zeros(1)
        return flag

    @overflow.setter
    def overflow(self, flag: Tensor) -> None:
        self._overflows[threading.get_ident()] = flag

    @property
    def value(self) -> float:
        return self.static_value or self.scale.item()

    @value.setter
    def value(self, value: float) -> None:
        value = positive_scale("loss_scale", value)
        self.scale.fill_(value)
        self.initial, self.passes = value, 0
        self.counters[Counter.BOTTOMED].zero_()
        self.revision += 1
        if not self.dynamic:
            self.static_value = value

    @property
    def clean_passes(self) -> int:
        return int(self.counters[Counter.CLEAN])

    @clean_passes.setter
    def clean_passes(self, count: int) -> None:
        self.counters[Counter.CLEAN].fill_(count)

    def snapshot(self, device: torch.device) -> Tensor:
        """The scale for one pass, which later updates leave alone. The scaler moves to the gradients' device."""
        if self.scale.device != device:
            self.scale, self.counters = self.scale.to(device), self.counters.to(device)
        if self.overflow.device != device:
            self.overflow = self.overflow.to(device)
        return self.scale.clone()

    def adopt(self, scale: Tensor, counters: Tensor) -> None:
        """Take over another scaler's state, without waiting for the device."""
        self.scale.copy_(scale)
        self.counters.copy_(counters)
        self.revision += 1

    def update(self, loss: Tensor | None = None, skip_slots: Sequence[Tensor] = ()) -> bool:
        """End a pass by what `overflow` holds. `loss` is a float32 scalar. Returns whether a skip may be marked."""
        loss = torch.zeros_like(self.scale) if loss is None else loss
        may_have_marked = kernels.update_scale(
            self.scale, self.counters, self.overflow, loss, skip_slots, self.settings
        )
        self.passes += 1
        self.revision += self.dynamic
        return may_have_marked
