"""Gradient clipping that reuses the norms from unscaling, and leaves its multiplication to the optimizer's kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.core import bulk
from shim.core.binding import Binding


def clip_norm(
    optimizers: Sequence[Any], bindings: Sequence[Binding], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> Tensor:
    """`bindings` is parallel to `optimizers`, or empty if they are not under shim's control."""
    for binding in bindings:
        binding.require_unscaled("amp.clip_grad_norm_")
        binding.refresh_groups()
    if not bindings or norm_type != 2 or error_if_nonfinite:
        params = {id(p): p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        return torch.nn.utils.clip_grad_norm_(list(params.values()), max_norm, norm_type, error_if_nonfinite)
    return clip(bindings, visible_grads(bindings), max_norm)


def visible_grads(bindings: Sequence[Binding]) -> list[Tensor]:
    """The gradients whose norms are not known: the script could have changed them since they were unscaled."""
    params = []
    for binding in bindings:
        if binding.master_grads.norms is None:
            binding.master_grads.reveal()
            params += binding.roster.masters
        params += binding.roster.direct
    return bulk.present_grads(params if len(bindings) == 1 else {id(p): p for p in params}.values())


def clip(bindings: Sequence[Binding], grads: list[Tensor], max_norm: float) -> Tensor:
    """Clip by the 2-norm. `grads` are the bindings' `visible_grads`."""
    deferred, squares = [], []
    for binding in bindings:
        binding.master_grads.worth_hiding = True
        if binding.master_grads.norms is not None:
            deferred.append(binding.master_grads)
            squares.append(binding.master_grads.norms)
    sparse = [] if bulk.all_dense(grads) else [grad for grad in grads if grad.is_sparse]
    dense = [grad for grad in grads if not grad.is_sparse] if sparse else grads
    if grads:
        squares.append(kernels.squared_norms(dense + [grad.coalesce().values() for grad in sparse]))
    if not squares:
        return torch.tensor(0.0)

    norm, factor = kernels.clip_factor(squares, max_norm)
    if dense:
        kernels.multiply(dense, factor)
    for grad in sparse:
        grad.mul_(factor.to(grad.device))
    for master_grads in deferred:
        master_grads.norms, master_grads.factor = None, factor
    return norm
