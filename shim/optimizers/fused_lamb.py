from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.core import updates
from shim.core.fused import FusedOptimizer


class FusedLAMB(FusedOptimizer):
    """LAMB (You et al., "Large Batch Optimization for Deep Learning", arXiv:1904.00962).

        g /= max(1, |all gradients| / max_grad_norm);  u as in FusedAdam;  w -= lr * u * |w| / |u| for each tensor

    The ratio is 1 where a norm is 0, and in groups without decay unless `use_nvlamb` is set. Without
    `grad_averaging` the mean takes g with weight 1, not 1 - beta1.

    >>> w = torch.ones(2, requires_grad=True)
    >>> w.sum().backward()
    >>> FusedLAMB([w], lr=0.25).step()
    >>> w.round(decimals=4).tolist()
    [0.75, 0.75]
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
    ) -> None:
        self._refuse_amsgrad(amsgrad)
        if not max_grad_norm > 0:
            self._refuse("max_grad_norm", max_grad_norm, "Pass a positive number, or inf for no clipping")
        self.adam_w_mode = int(adam_w_mode)
        self.use_nvlamb = use_nvlamb
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(
            params, {**defaults, "grad_averaging": grad_averaging, "max_grad_norm": max_grad_norm}, set_grad_none
        )

    def _clipping(self, step: updates.Step) -> Tensor | None:
        squares = [batch.squared_norms() for batches in step.batches for batch in batches]
        if not squares:
            return None
        norm = torch.cat([part.to(squares[0].device) for part in squares]).sum().sqrt()
        return (norm / self.defaults["max_grad_norm"]).clamp(min=1).reciprocal()

    def fused_update(self, step: updates.Step) -> None:
        counts, clipping = self.count_step(step), self._clipping(step)
        for group, batch, settings in step.each(self, lambda group: updates.adam_settings(group, self.adam_w_mode)):
            assert clipping is not None
            means, variances = updates.state_columns(self, batch.params, ["exp_avg", "exp_avg_sq"])
            factor = clipping if batch.factor is None else clipping * batch.factor.to(clipping.device)
            steps = [counts[id(group)]] * len(means)
            trust = bool(self.use_nvlamb or group["weight_decay"])
            kernels.lamb(
                batch.grads, batch.params, means, variances, batch.copies, steps, settings, trust, step.skip, factor
            )
