"""Per-tensor chores as loops that run in C. A model may have thousands of tensors, and these run every step."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from itertools import compress, repeat
from operator import attrgetter, is_, is_not
from typing import Any

import torch
from torch import Tensor

from shim.torch_private.tensors import version, zero_all

grad_of = attrgetter("grad")
dtype_of = attrgetter("dtype")
layout_of = attrgetter("layout")
requires_grad = attrgetter("requires_grad")


def exhaust(calls: Iterable[Any]) -> None:
    deque(calls, maxlen=0)


def grads(params: Iterable[Tensor]) -> list[Any]:
    return list(map(grad_of, params))


def set_grads(params: Iterable[Tensor], values: Iterable[Tensor | None]) -> None:
    exhaust(map(setattr, params, repeat("grad"), values))


def clear_grads(params: Iterable[Tensor]) -> None:
    set_grads(params, repeat(None))


def ids(objects: Iterable[Any]) -> list[int]:
    """What to compare where == on tensors would compare their values."""
    return list(map(id, objects))


def same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(first) == len(second) and all(map(is_, first, second))


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(version, tensors))


def any_present(values: Iterable[Any]) -> bool:
    return any(map(is_not, values, repeat(None)))


def where_present(values: list[Any], *others: list[Any]) -> Sequence[list[Any]]:
    """The parallel lists, without the rows whose `values` entry is None."""
    mask = list(map(is_not, values, repeat(None)))
    if all(mask):
        return values, *others
    return [list(compress(column, mask)) for column in (values, *others)]


def present_grads(params: Iterable[Tensor]) -> list[Tensor]:
    return where_present(grads(params))[0]


def zero_grads(params: Iterable[Tensor]) -> None:
    """As `zero_grad(set_to_none=False)`."""
    present = present_grads(params)
    for grad in filter(requires_grad, present):
        grad.detach_() if grad.grad_fn else grad.requires_grad_(False)
    zero_all(present)


def all_dense(tensors: Iterable[Tensor]) -> bool:
    return set(map(layout_of, tensors)) <= {torch.strided}
