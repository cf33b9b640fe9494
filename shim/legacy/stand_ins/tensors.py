"""Tensor methods and call forms that torch has dropped."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ...torch_private.legacy import is_unshared, viewed
from .. import callers


def is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        return not (value.is_floating_point() or value.is_complex())
    return hasattr(value, "__index__") and not hasattr(value, "__len__")


def view(function: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Comparisons, `clone`, casts and convolutions used to give contiguous results. Now they keep their input's order.

    A write through the view must reach the tensor, so the tensor itself is laid out anew. That would cut it off from
    whatever shares its memory, such as the weight whose `.data` it is. Then only a mask is copied, and refuses writes.
    """
    base = viewed(tensor)
    whole = tensor if base is None else base
    is_mask = tensor.dtype is torch.bool
    if tensor.layout is not torch.strided or whole.is_contiguous() or type(whole) is not Tensor:
        return NotImplemented
    if not (is_mask or callers.is_script()):
        return NotImplemented
    rows = ... if base is None else _rows(tensor, base)
    if rows is not None and is_unshared(tensor):
        laid_out = whole.detach().contiguous()
        function(laid_out[rows], *args, **kwargs)  # a wrong shape fails before anything has changed
        whole.data = laid_out
        tensor.data = laid_out[rows]
        return function(tensor, *args, **kwargs)
    if not is_mask or torch.is_inference_mode_enabled():
        return NotImplemented
    with torch.inference_mode():  # torch refuses later writes to what is made here
        return function(tensor.clone(memory_format=torch.contiguous_format), *args, **kwargs)


def _rows(part: Tensor, base: Tensor) -> slice | None:
    """The slice for which `part` is `base[slice]`, if there is one and autograd has no record of the layout."""
    is_alike = (part.dtype, part.shape[1:], part.stride()) == (base.dtype, base.shape[1:], base.stride())
    if not is_alike or base.requires_grad or not base.stride(0):
        return None
    start, rest = divmod(int(part.storage_offset() - base.storage_offset()), base.stride(0))
    return slice(start, start + len(part)) if not rest and 0 <= start <= len(base) - len(part) else None


def divide_in_place(function: Any, tensor: Tensor, other: Any) -> Any:
    if not (is_integer(tensor) and is_integer(other)):
        return NotImplemented
    return tensor.div_(other, rounding_mode="trunc")


def hundred_steps(function: Any, start: Any, end: Any, **options: Any) -> Any:
    return NotImplemented if options.get("steps") is not None else function(start, end, **{**options, "steps": 100})


def zero_gradients(x: Any) -> None:
    if isinstance(x, Tensor):
        if x.grad is not None:
            x.grad.detach_().zero_()
    elif isinstance(x, Iterable):
        for each in x:
            zero_gradients(each)
