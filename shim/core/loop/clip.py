"""Gradient clipping that reuses the norms from unscaling, and leaves its multiplication to the optimizer's kernel."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.core import events, tensor_lists
from shim.core.loop import upkeep
from shim.core.loop.record import OptimizerRecord
from shim.core.replicas import shards


def clip_norm(
    optimizers: Sequence[Any],
    records: Sequence[OptimizerRecord],
    max_norm: float,
    norm_type: float,
    error_if_nonfinite: bool,
) -> Tensor:
    """`records` is parallel to `optimizers`, or empty if they are not under shim's control."""
    for record in records:
        upkeep.require_unscaled(record, "amp.clip_grad_norm_")
        upkeep.follow_groups(record)
    if not records or norm_type != 2 or error_if_nonfinite or any(record.sharding for record in records):
        params = {id(p): p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]}
        if shards.any_sharded(list(params.values())):
            return clip_sharded(list(params.values()), max_norm, norm_type, error_if_nonfinite)
        return torch.nn.utils.clip_grad_norm_(list(params.values()), max_norm, norm_type, error_if_nonfinite)
    return clip(records, visible_grads(records), max_norm)


@torch.no_grad()
def clip_sharded(params: list[Tensor], max_norm: float, norm_type: Any, error_if_nonfinite: bool) -> Tensor:
    """Clip by the norm over all ranks' parts. Every rank must call it, and gets the same norm."""
    grads, params = tensor_lists.drop_none_rows(shards.grads(params), params)
    if not grads:
        return torch.tensor(0.0)
    if (order := float(norm_type)) == 2:
        norm = shards.whole(tensor_lists.squared_norms(grads), params).sum().sqrt()
    else:
        parts = [grad.to_dense() if grad.numel() else grad.new_zeros(1) for grad in grads]
        norms = torch.stack([torch.linalg.vector_norm(part, order).float() for part in parts])
        if order == math.inf:
            norm = shards.whole(norms, params, largest=True).max()
        else:
            norm = shards.whole(norms**order, params).sum() ** (1 / order)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The gradients' norm is {float(norm)}, and error_if_nonfinite is set.")
    kernels.multiply(grads, (max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


def visible_grads(records: Sequence[OptimizerRecord]) -> list[Tensor]:
    """The gradients whose norms are not known: the script could have changed them since they were unscaled."""
    params = []
    for record in records:
        if record.master_grads.norms is None:
            record.master_grads.reveal()
            params += record.table.masters
        params += record.table.plain
    return tensor_lists.present_grads(params if len(records) == 1 else {id(p): p for p in params}.values())


def clip(records: Sequence[OptimizerRecord], grads: list[Tensor], max_norm: float) -> Tensor:
    """Clip by the 2-norm. `grads` are the records' `visible_grads`."""
    deferred, squares = [], []
    for record in records:
        events.tell("before_clip", record.table.plain)
        record.master_grads.worth_hiding = True
        if record.master_grads.norms is not None:
            deferred.append(record.master_grads)
            squares.append(record.master_grads.norms)
    if grads:
        squares.append(tensor_lists.squared_norms(grads))
    if not squares:
        return torch.tensor(0.0)

    norm, factor = kernels.clip_factor(squares, max_norm)
    sparse = [] if tensor_lists.all_dense(grads) else [grad for grad in grads if grad.is_sparse]
    if dense := [grad for grad in grads if not grad.is_sparse] if sparse else grads:
        kernels.multiply(dense, factor)
    for grad in sparse:
        grad.mul_(factor.to(grad.device))
    for master_grads in deferred:
        master_grads.clip(factor)
    return norm
