"""Reading the range of tensors. Every call waits for the device."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shim.core.nested.walk import map_tensors
from shim.core.policy import HALVES
from shim.torch_private import versions

_READABLE = (*HALVES, torch.float32, torch.float64)


class Span(NamedTuple):
    """The lowest and highest value, counting 0. Both are NaN if any value is."""

    low: float
    high: float

    @property
    def peak(self) -> float:
        return max(abs(self.low), abs(self.high))

    @property
    def finite(self) -> bool:
        return math.isfinite(self.peak)

    @property
    def may_be_mask(self) -> bool:
        """Only -inf is amiss, which attention masks and masked logits hold on purpose."""
        return self.low == -math.inf and math.isfinite(self.high)

    @property
    def flaw(self) -> str:
        return "NaN" if math.isnan(self.high) else "-inf" if self.may_be_mask else "inf"


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def span(tensors: Iterable[Tensor | None]) -> Span:
    low = high = 0.0
    for tensor in tensors:
        if tensor is None or tensor.dtype not in _READABLE or tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
            continue
        values = versions.unwrapped(tensor).detach()
        if values.is_nested or values.layout is not torch.strided:
            values = (values.coalesce() if values.is_sparse else values).values()
        if values.numel():
            least, most = map(float, torch.aminmax(values))
            if math.isnan(least) or math.isnan(most):
                return Span(math.nan, math.nan)
            low, high = min(low, least), max(high, most)
    return Span(low, high)


def is_additive_mask(tensor: Tensor) -> bool:
    """Whether it holds -inf, and otherwise only zeros, as the masks that attention adds to its scores do."""
    if tensor.is_nested or tensor.layout is not torch.strided or not span([tensor]).may_be_mask:
        return False
    return not versions.unwrapped(tensor).detach().nan_to_num(neginf=0).any()
