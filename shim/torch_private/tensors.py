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
#: A handle is valid for as long as its storage object lives. The count is of all that share the memory.
storage_handle: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
storage_use_count: Callable[[int], int] = torch._C._storage_Use_Count
