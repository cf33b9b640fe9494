"""What a list of tensors is like, remembered from step to step.

To ask each tensor for its dtype, shape and so on would cost the host more than the operations that follow.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shim.kernels.lists import count_none, gather
from shim.torch_private import foreach

DTYPES = {torch.float32, torch.float16, torch.bfloat16}


class Traits(NamedTuple):
    """Of ordinary tensors: strided floats of at most 32 bits, on one device."""

    device: torch.device
    dtypes: set[torch.dtype]
    shapes: list[torch.Size]
    strides: list[tuple[int, ...]]
    dense: bool  #: each is contiguous or channels-last

    @property
    def is_float32(self) -> bool:
        return self.dtypes == {torch.float32}


def of(tensors: Sequence[Any]) -> Traits | None:
    """None unless all are ordinary tensors. The list must not be empty."""
    if (first := tensors[0]) is None:
        return None
    recent = _recent(len(tensors), first.dtype, first.shape)
    for matches, traits in tuple(recent):  # a copy, since other threads add to it
        if matches(*tensors):
            return traits
    if found := _read(tensors):
        recent.appendleft((foreach.matcher(tensors), found))
    return found


@functools.lru_cache(maxsize=256)
def _recent(count: int, dtype: torch.dtype, shape: torch.Size) -> deque[tuple[Callable[..., bool], Traits]]:
    """The latest lists of this length that began with such a tensor. None of their tensors is kept."""
    return deque(maxlen=8)


def _read(tensors: Sequence[Tensor]) -> Traits | None:
    if count_none(tensors) or set(gather(tensors, "layout")) != {torch.strided}:
        return None
    devices, dtypes = set(gather(tensors, "device")), set(gather(tensors, "dtype"))
    # The operations refuse what is lazily negated, as the gradient of a conjugate's imaginary part is.
    if len(devices) > 1 or dtypes - DTYPES or any(map(Tensor.is_neg, tensors)):
        return None
    dense = all(t.is_contiguous() or t.is_contiguous(memory_format=torch.channels_last) for t in tensors)
    return Traits(devices.pop(), dtypes, gather(tensors, "shape"), list(map(Tensor.stride, tensors)), dense)
