"""Divide one pass's gradients by the scale, and add them to those of earlier passes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from shim import kernels
from shim.core import bulk


def _ordinary(grads: list[Tensor]) -> bool:
    return bulk.all_dense(grads) and not any(map(bulk.requires_grad, grads))


def _unscaled(grad: Tensor, earlier: Tensor | None, dtype: torch.dtype, scale: Tensor, flag: Tensor) -> Tensor:
    """For gradients that are sparse, or part of a graph that must stay differentiable."""
    fresh = grad.to(torch.promote_types(grad.dtype, torch.float32)) * scale.reciprocal().to(grad.device)
    fresh = fresh.coalesce() if fresh.is_sparse else fresh
    values = fresh if fresh.layout is torch.strided else fresh.values()
    flag.masked_fill_(~values.detach().isfinite().all().to(flag.device), 1)
    if earlier is not None:
        fresh = earlier + fresh if fresh.is_sparse else fresh + earlier
    return fresh.to(dtype)


def _own_memory(grads: list[Tensor]) -> list[Tensor]:
    """Autograd may give two parameters views of one tensor, which would be unscaled twice in place."""
    addresses = list(map(Tensor.data_ptr, grads))
    if len(set(addresses)) == len(addresses):
        return grads
    first = dict(zip(reversed(addresses), reversed(range(len(grads))), strict=True))
    return [grad if first[addresses[i]] == i else grad.clone() for i, grad in enumerate(grads)]


def unscale_into(
    targets: list[Tensor],
    grads: list[Tensor],
    earlier: list[Tensor | None],
    scale: Tensor,
    flag: Tensor,
    allocate: Callable[[list[Tensor]], list[Tensor]] | None = None,
) -> Tensor | None:
    """Set each target's `.grad` to grad / scale + earlier, and `flag` if a grad is not finite.

    The result goes into `earlier` where there is one, as autograd's would. Otherwise it goes into a tensor from
    `allocate`, or without that into the gradient itself. With `allocate`, returns the results' squared norms if
    they came for free.
    """
    if not targets:
        return None
    sums = bulk.where_present(earlier)[0]
    if not (_ordinary(grads) and _ordinary(sums)):
        usual = []
        for target, grad, before in zip(targets, grads, earlier, strict=True):
            if _ordinary([grad] if before is None else [grad, before]):
                usual.append((target, grad, before))
            else:
                bulk.set_grads([target], [_unscaled(grad, before, target.dtype, scale, flag)])
        if usual:
            targets, grads, earlier = map(list, zip(*usual, strict=True))
            unscale_into(targets, grads, earlier, scale, flag, allocate)
        return None

    if allocate is None:
        fresh = _own_memory(grads)
        assigned = not sums and fresh is grads
        grads = fresh
    else:
        assigned = len(sums) == len(targets)
    if len(sums) == len(targets):
        outs = sums
    elif not sums:
        outs = grads if allocate is None else allocate(targets)
    else:
        rows = [i for i, before in enumerate(earlier) if before is None]
        spare = iter([grads[i] for i in rows] if allocate is None else allocate([targets[i] for i in rows]))
        outs = [next(spare) if before is None else before for before in earlier]
    norms = kernels.unscale(grads, earlier if sums else None, outs, scale, flag, norms=allocate is not None)
    if not assigned:
        bulk.set_grads(targets, outs)
    return norms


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
