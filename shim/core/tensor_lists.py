"""Per-tensor chores as loops that run in C. A model may have thousands of tensors, and these run every step."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.kernels.lists import count_none, gather, same
from shim.torch_private.tensors import VERSION, zero_all

#: Whether two lists hold the very same objects.
same_objects = same


def capturing(device: torch.device) -> bool:
    """Whether work for this device now goes into a CUDA graph, so that no value can be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def exhaust(calls: Iterable[Any]) -> None:
    deque(calls, maxlen=0)


def grads(params: Iterable[Tensor]) -> list[Any]:
    return gather(params, "grad")


def dtypes(tensors: Iterable[Tensor]) -> set[torch.dtype]:
    return set(gather(tensors, "dtype"))


def requiring_grad(tensors: Iterable[Tensor]) -> list[bool]:
    return gather(tensors, "requires_grad")


def set_grads(params: Iterable[Tensor], values: Iterable[Tensor | None]) -> None:
    exhaust(map(setattr, params, repeat("grad"), values))


def clear_grads(params: Iterable[Tensor]) -> None:
    set_grads(params, repeat(None))


def ids(objects: Iterable[Any]) -> list[int]:
    """What to compare where == on tensors would compare their values."""
    return list(map(id, objects))


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return gather(tensors, VERSION)


def any_present(values: Sequence[Any]) -> bool:
    return count_none(values) < len(values)


def drop_none_rows(values: list[Any], *others: list[Any]) -> Sequence[list[Any]]:
    """The parallel lists, without the rows whose `values` entry is None."""
    absent = count_none(values)
    if not absent:
        return values, *others
    mask = list(map(is_not, values, repeat(None))) if absent < len(values) else []
    return [list(compress(column, mask)) for column in (values, *others)]


def present_grads(params: Iterable[Tensor]) -> list[Tensor]:
    return drop_none_rows(grads(params))[0]


def zero_grads(params: Iterable[Tensor]) -> None:
    """As `zero_grad(set_to_none=False)`."""
    present = present_grads(params)
    for grad in compress(present, requiring_grad(present)):
        grad.detach_() if grad.grad_fn else grad.requires_grad_(False)
    zero_all(present)


def all_dense(tensors: Iterable[Tensor]) -> bool:
    return set(gather(tensors, "layout")) <= {torch.strided}


def squared_norms(tensors: list[Tensor], flag: Tensor | None = None) -> Tensor:
    """Each tensor's sum of squares, be it dense or sparse. Sets `flag` if a value is not finite."""
    if not all_dense(tensors):
        tensors = [tensor.detach().coalesce().values() if tensor.is_sparse else tensor for tensor in tensors]
    return kernels.squared_norms(tensors, flag)
