"""Divide one pass's gradients by the scale, and add them to those of earlier passes."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.core import tensor_lists


def _ordinary(grads: list[Tensor]) -> bool:
    return tensor_lists.all_dense(grads) and not any(tensor_lists.requiring_grad(grads))


def _unscaled(grad: Tensor, earlier: Tensor | None, dtype: torch.dtype, scale: Tensor, flag: Tensor) -> Tensor:
    """For gradients that are sparse, or part of a graph that must stay differentiable."""
    fresh = grad.to(torch.promote_types(grad.dtype, torch.float32)) * scale.reciprocal().to(grad.device)
    fresh = fresh.coalesce() if fresh.is_sparse else fresh
    values = fresh if fresh.layout is torch.strided else fresh.values()
    flag.masked_fill_(~values.detach().isfinite().all().to(flag.device), 1)
    if earlier is not None:
        fresh = earlier + fresh if fresh.is_sparse else fresh + earlier
    return fresh.to(dtype)


def own_memory(grads: list[Tensor]) -> list[Tensor]:
    """These dense gradients, with copies for those that overlap another, which would be unscaled twice in place."""
    addresses = list(map(Tensor.data_ptr, grads))
    if len(set(addresses)) == len(addresses) and not any(map(Tensor.storage_offset, grads)):
        return grads
    apart, end = list(grads), 0
    for i in sorted(range(len(grads)), key=addresses.__getitem__):
        if addresses[i] < end:
            apart[i] = grads[i].clone()
        else:
            end = addresses[i] + grads[i].nbytes
    return grads if tensor_lists.same_objects(apart, grads) else apart


def unscale(
    targets: list[Tensor],
    grads: list[Tensor],
    earlier: list[Tensor | None],
    scale: Tensor,
    flag: Tensor,
    allocate: Callable[[list[Tensor]], list[Tensor]] | None = None,
) -> tuple[list[Tensor], Tensor | None]:
    """Each target's new gradient, grad / scale + earlier. Sets `flag` if a grad is not finite.

    The result goes into `earlier` where there is one, as autograd's would. Otherwise it goes into a tensor from
    `allocate`, or without that into the gradient itself. With `allocate`, and if all are ordinary dense tensors,
    their squared norms come too.
    """
    sums = tensor_lists.drop_none_rows(earlier)[0]
    if not (_ordinary(grads) and _ordinary(sums)):
        rows = list(zip(targets, grads, earlier, strict=True))
        usual = [_ordinary([grad] if before is None else [grad, before]) for _, grad, before in rows]
        columns: list[Any] = [list(compress(column, usual)) for column in (targets, grads, earlier)]
        done = iter(unscale(columns[0], columns[1], columns[2], scale, flag, allocate)[0] if any(usual) else ())
        return [
            next(done) if is_usual else _unscaled(grad, before, target.dtype, scale, flag)
            for is_usual, (target, grad, before) in zip(usual, rows, strict=True)
        ], None

    if allocate is None:  # two parameters may have views of one tensor, and these results are written in place
        grads = grads if len(sums) == len(targets) else own_memory(grads)
        if sums and (apart := own_memory(sums)) is not sums:
            sums, each = apart, iter(apart)
            earlier = [None if before is None else next(each) for before in earlier]
    if len(sums) == len(targets):
        outs = sums
    elif not sums:
        outs = grads if allocate is None else allocate(targets)
    else:
        new = [before is None for before in earlier]
        spare = iter(compress(grads, new) if allocate is None else allocate(list(compress(targets, new))))
        outs = [next(spare) if before is None else before for before in earlier]
    return outs, kernels.unscale(grads, earlier if sums else None, outs, scale, flag, norms=allocate is not None)


def unscaled_copies(grads: list[Tensor], scale: Tensor, flag: Tensor) -> list[Tensor]:
    """grad / scale as new tensors, in float32 at least, since small gradients would vanish in half."""
    dtypes = [torch.promote_types(grad.dtype, torch.float32) for grad in grads]
    if not _ordinary(grads):
        return [_unscaled(grad, None, dtype, scale, flag) for grad, dtype in zip(grads, dtypes, strict=True)]
    outs = [torch.empty_like(grad, dtype=dtype) for grad, dtype in zip(grads, dtypes, strict=True)]
    sources = [
        grad if grad.stride() == out.stride() else out.copy_(grad) for grad, out in zip(grads, outs, strict=True)
    ]
    kernels.unscale(sources, None, outs, scale, flag)
    return outs
