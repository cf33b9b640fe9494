"""Tensor internals: version counters, reference counts, and `.grad` without a subclass's override."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_BASE: Any = torch._C.TensorBase

#: These are C callables, so that `map` over a thousand tensors runs no Python.
get_grad: Callable[[Tensor], Any] = _BASE.grad.__get__
set_grad: Callable[[Tensor, Tensor | None], None] = _BASE.grad.__set__
version: Callable[[Tensor], int] = attrgetter("_version")
use_count: Callable[[Tensor], int] = _BASE._use_count


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """How many tensors and storage objects share this memory."""
    return torch._C._storage_Use_Count(storage._cdata)
