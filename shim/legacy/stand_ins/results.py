"""Calls that work today with another result, which `--torch` brings back.

Arithmetic changes in the script's own code only: installed libraries, and torch itself, count on today's.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import torch

from .. import callers
from .masks import is_alone
from .tensors import is_integer


def full(function: Any, size: Any, fill_value: Any, **kwargs: Any) -> Any:
    is_open = kwargs.get("dtype") is None and kwargs.get("out") is None
    if not (is_open and is_integer(fill_value) and callers.is_script()):
        return NotImplemented
    return function(size, fill_value, **{**kwargs, "dtype": torch.get_default_dtype()})


class _Operation:
    """A binary operation's old result, with a repair for each way to spell it.

    `old(input, other, in_place, **options)` gives that result, for the operands that `applies` accepts.
    """

    def __init__(self, applies: Callable[[Any, Any], bool], old: Callable[..., Any]) -> None:
        self.applies, self.old = applies, old

    def _repair(self, input: Any, other: Any, in_place: bool, options: dict[str, Any]) -> Any:
        is_old = "rounding_mode" not in options and self.applies(input, other) and callers.is_script()
        return self.old(input, other, in_place, **options) if is_old else NotImplemented

    def plain(self, function: Any, input: Any, other: Any, **options: Any) -> Any:
        return self._repair(input, other, False, options)

    def reflected(self, function: Any, other: Any, input: Any) -> Any:
        return self._repair(input, other, False, {})

    def in_place(self, function: Any, input: Any, other: Any, **options: Any) -> Any:
        return self._repair(input, other, True, options)


def _truncated(input: Any, other: Any, in_place: bool, **options: Any) -> Any:
    return (torch.Tensor.div_ if in_place else torch.div)(input, other, rounding_mode="trunc", **options)


def _counted(input: Any, other: Any, in_place: bool, **options: Any) -> Any:
    if not in_place:
        return torch.add(torch.as_tensor(input).byte(), other, **options)
    total = input.byte().add_(other, **options)
    if is_alone(input):
        input.data = total
        return input
    if (total > 1).any():
        raise RuntimeError(
            "This sum of masks counts past 1, as before torch 1.2, but it goes into a bool tensor that shares its "
            "memory. Call `.byte()` on the comparison that made that tensor."
        )
    return input.copy_(total)


def _are_masks(*operands: Any) -> bool:
    kinds = [each.dtype if isinstance(each, torch.Tensor) else type(each) for each in operands]
    return kinds[0] in (torch.bool, bool) and kinds[1] in (torch.bool, bool, torch.uint8) and kinds != [bool, bool]


add = _Operation(_are_masks, _counted)
div = _Operation(lambda *operands: all(map(is_integer, operands)), _truncated)
floor_divide = _Operation(lambda *operands: all(isinstance(each, torch.Tensor | Real) for each in operands), _truncated)


def invert(function: Any, mask: torch.Tensor) -> Any:
    return 1 - mask if mask.dtype is torch.uint8 and callers.is_script() else NotImplemented


def affine_grid(function: Any, theta: Any, size: Any) -> Any:
    return function(theta, size, align_corners=True) if callers.is_script() else NotImplemented


def grid_sample(function: Any, input: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros") -> Any:
    return function(input, grid, mode, padding_mode, align_corners=True) if callers.is_script() else NotImplemented


def unchecked(init: Any, distribution: Any, *shapes: Any, validate_args: Any = None, **kwargs: Any) -> Any:
    if validate_args is not None or len(shapes) > 2:
        return NotImplemented
    return init(distribution, *shapes, validate_args=False, **kwargs)


def zero_grad(function: Any, owner: Any) -> Any:
    return function(owner, set_to_none=False)
