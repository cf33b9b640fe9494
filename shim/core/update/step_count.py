"""A step count that the device keeps, and that scripts can use as the int that Apex had there."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class DeviceStepCount:
    """Each use as a number waits for the device, and gives a plain Python value. So does a copy or a pickle."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def on(cls, device: torch.device, count: Any) -> DeviceStepCount:
        """A count of any kind, as one that `device` keeps. One that it keeps already is returned as it is."""
        if isinstance(count, cls) and count.tensor.device == device:
            return count
        return cls(torch.full((), float(count), dtype=torch.float32, device=device))

    def __int__(self) -> int:
        return int(self.tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _as_int(name: str) -> Any:
    def method(self: DeviceStepCount, *others: Any) -> Any:
        value = float(int(self)) if any(isinstance(other, float) for other in others) else int(self)
        return getattr(value, name)(*(int(other) if isinstance(other, DeviceStepCount) else other for other in others))

    return method


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "bool", "float", "index", "repr", "format")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(DeviceStepCount, f"__{_name}__", _as_int(f"__{_name}__"))
