"""A step count that the device keeps, and that scripts can use as the int that Apex had there."""

from __future__ import annotations

from typing import Any

from torch import Tensor


class DeviceCount:
    """Each use as a number waits for the device, and gives a plain Python value. So does a copy or a pickle."""

    __hash__ = None  # type: ignore[assignment]

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __int__(self) -> int:
        return int(self.tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _as_int(name: str) -> Any:
    def method(self: DeviceCount, *others: Any) -> Any:
        value = float(int(self)) if any(isinstance(other, float) for other in others) else int(self)
        return getattr(value, name)(*(int(other) if isinstance(other, DeviceCount) else other for other in others))

    return method


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "bool", "float", "index", "repr", "format")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(DeviceCount, f"__{_name}__", _as_int(f"__{_name}__"))
