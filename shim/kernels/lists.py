"""Chores on long lists, in the extension and in plain Python. The extension's miss the processor's cache less."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from operator import attrgetter, is_
from typing import Any

from shim.kernels.backend import extension


def plain_gather(tensors: Iterable[Any], name: str) -> list[Any]:
    """This attribute of each tensor."""
    return list(map(attrgetter(name), tensors))


def plain_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether two lists hold the very same objects."""
    return len(first) == len(second) and all(map(is_, first, second))


def plain_count_none(values: Sequence[Any]) -> int:
    """`values.count(None)`, which would have torch compare each tensor with None."""
    return sum(map(is_, values, repeat(None)))


gather: Callable[[Iterable[Any], str], list[Any]] = extension.gather if extension else plain_gather
same: Callable[[Sequence[Any], Sequence[Any]], bool] = extension.same if extension else plain_same
count_none: Callable[[Sequence[Any]], int] = extension.count_none if extension else plain_count_none
