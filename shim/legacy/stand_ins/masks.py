"""Masks were uint8 until torch 1.2, and comparisons gave them. Both kinds were accepted until 2.1."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...torch_private.legacy import is_unshared, viewed


def _has_dtype(value: Any, dtype: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dtype is dtype


def _as_bool(mask: Tensor) -> Tensor:
    """`~mask` used to swap 0 and 1. Today it makes 255 and 254 of them, and those keep the old meaning here."""
    return (mask != 0) & (mask != 254)


def is_alone(mask: Tensor) -> bool:
    """Whether a mask can become uint8 in place, with no other tensor left holding the old values."""
    return viewed(mask) is None and is_unshared(mask)


def masked(function: Any, input: Tensor, mask: Any, *args: Any, **kwargs: Any) -> Any:
    return function(input, _as_bool(mask), *args, **kwargs) if _has_dtype(mask, torch.uint8) else NotImplemented


def indexed(function: Any, tensor: Tensor, indices: Any, *args: Any, **kwargs: Any) -> Any:
    parts = indices if isinstance(indices, tuple | list) else (indices,)
    if not any(_has_dtype(part, torch.uint8) for part in parts):
        return NotImplemented
    parts = tuple(_as_bool(part) if _has_dtype(part, torch.uint8) else part for part in parts)
    return function(tensor, parts, *args, **kwargs)


def attention(function: Any, mask: Any, *args: Any, **kwargs: Any) -> Any:
    return function(_as_bool(mask), *args, **kwargs) if _has_dtype(mask, torch.uint8) else NotImplemented


def as_numbers(function: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(_has_dtype(arg, torch.bool) for arg in args):
        return NotImplemented
    return function(*(arg.byte() if _has_dtype(arg, torch.bool) else arg for arg in args), **kwargs)


def subtract(function: Any, input: Tensor, other: Any, **options: Any) -> Any:
    if input.dtype is not torch.bool:
        return as_numbers(function, input, other, **options)
    if not is_alone(input):
        return NotImplemented
    input.data = function(input.byte(), other.byte() if _has_dtype(other, torch.bool) else other, **options)
    return input


def combined(function: Any, mask: Tensor, other: Any) -> Any:
    is_mixed = mask.dtype is torch.bool and _has_dtype(other, torch.uint8)
    return function(mask, _as_bool(other)) if is_mixed else NotImplemented
