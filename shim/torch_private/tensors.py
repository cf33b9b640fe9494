"""Tensor internals: version counters, reference counts and a multi-tensor operation."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter

import torch
from torch import Tensor

VERSION = "_version"  #: the attribute that counts a tensor's in-place changes

#: These are C callables, so that `map` over a thousand tensors runs no Python.
use_count: Callable[[Tensor], int] = torch._C.TensorBase._use_count  # type: ignore[attr-defined]
#: A handle is valid for as long as its storage object lives. The count is of all that share the memory.
storage_handle: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
storage_use_count: Callable[[int], int] = torch._C._storage_Use_Count


def zero_all(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)
