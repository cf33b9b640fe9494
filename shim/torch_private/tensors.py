"""Internals of tensors and devices: version counters, views, streams and contexts."""

from __future__ import annotations

import torch
from torch import Tensor

VERSION = "_version"  #: the attribute that counts a tensor's in-place changes


def current_stream(index: int) -> int:
    """`torch.cuda.current_stream(index).cuda_stream`, without making a Stream object."""
    return torch._C._cuda_getCurrentRawStream(index)


def gpus_in_use() -> int:
    """On how many CUDA devices this process has a context. Asking makes none."""
    return sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))  # type: ignore[attr-defined]


def zero_all(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    base = tensor._base
    return tensor if base is None else base
