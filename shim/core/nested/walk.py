"""Mapping a function over the tensors inside nested arguments and results."""

from __future__ import annotations

import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shim.core.nested import batch_objects as batches
from shim.core.nested import rebuild as rebuilding
from shim.torch_private import versions

TensorMap = Callable[[Tensor], Any]

_PLAIN = (tuple, list, dict)
_ATOMS = (type(None), bool, int, float, str, bytes, type, torch.nn.Module)


def map_tensors(value: Any, fn: TensorMap) -> Any:
    """`value` with `fn` applied to every tensor in it. `value` itself is never changed.

    Containers keep their type, and one in which nothing changes comes back as the same object. Besides Python's
    containers this opens dataclasses, namespaces and batch objects, which are known by their `to` method.
    """
    return _map(value, fn, [], (), None)


def map_sequences(value: Any, fn: TensorMap) -> Any:
    """As `map_tensors`, but it opens only lists and tuples. Whoever gets the result can still write to the rest."""
    return _map(value, fn, [], (), None, sequences_only=True)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    """`value` with its floating tensors in `dtype`. In a batch object, those that its own `to` casts."""
    return _map(value, lambda t: t.to(dtype) if t.is_floating_point() and t.dtype != dtype else t, [], (), dtype)


def _map(
    value: Any,
    fn: TensorMap,
    replaced: list[Any],
    parents: tuple[int, ...],
    dtype: torch.dtype | None,
    sequences_only: bool = False,
) -> Any:
    """`replaced` grows with each change, since `torch.compile` cannot compare containers by identity."""
    if isinstance(value, Tensor):
        result = fn(value)
        if result is not value:
            replaced.append(value)
        return result
    if isinstance(value, _ATOMS) or (sequences_only and not isinstance(value, (list, tuple))):
        return value
    if not torch.compiler.is_compiling():
        if id(value) in parents:
            return value
        parents = (*parents, id(value))
    elif not (versions.COMPILER_REBUILDS_CONTAINERS or type(value) in _PLAIN) and torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(_map)(value, fn, replaced, parents, dtype, sequences_only)

    def changes(items: Any) -> dict[Any, Any]:
        found = {}
        for key, old in items:
            count = len(replaced)
            new = _map(old, fn, replaced, parents, dtype, sequences_only)
            if len(replaced) > count:
                found[key] = new
        return found

    if isinstance(value, tuple):
        changed = changes(enumerate(value))
        return rebuilding.tuple_like(value, [changed.get(i, old) for i, old in enumerate(value)]) if changed else value
    if isinstance(value, (list, deque, UserList)):
        return rebuilding.with_items(value, changes(enumerate(value)))
    if isinstance(value, Mapping):
        return rebuilding.with_items(value, changes(value.items()))
    is_batch = batches.is_batch(value)
    if is_batch and dtype is not None:
        through = batches.cast
        if torch.compiler.is_dynamo_compiling():  # it can't trace that, so spare it the break where possible
            if not hasattr(type(value), "__slots__") and not changes(dict(value.__dict__).items()):
                return value
            through = torch.compiler.disable(through)
        understood, result = through(value, dtype)
        if result is not None:
            replaced.append(value)
            return result
        if understood:
            return value
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
        return rebuilding.with_attributes(value, changes([(name, getattr(value, name)) for name in names]))
    if isinstance(value, SimpleNamespace) or is_batch:
        return rebuilding.with_attributes(value, changes(rebuilding.attributes(value).items()))
    return value
