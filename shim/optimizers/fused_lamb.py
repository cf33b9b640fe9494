from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shim import amp_C, kernels
from shim.core.replicas import shards
from shim.core.update import rules
from shim.core.update.fused_base import FusedOptimizer
from shim.core.update.plan import UpdatePlan
from shim.core.update.state import state_columns


class FusedLAMB(FusedOptimizer):
    """LAMB (You et al., "Large Batch Optimization for Deep Learning", arXiv:1904.00962).

        g /= max(1, |all gradients| / max_grad_norm);  u as in FusedAdam;  w -= lr * u * |w| / |u| for each tensor

    The ratio is 1 where a norm is 0.

    Args:
        params: the parameters, or dicts that define groups of them.
        lr: the learning rate.
        bias_correction: False leaves the moments uncorrected.
        betas: how much of each moment a step keeps.
        eps: added to the root of the second moment.
        weight_decay: the strength of the decay.
        amsgrad: must be False.
        adam_w_mode: False adds the decay to g, not to u.
        grad_averaging: False gives g the weight 1 in the mean, not 1 - beta1.
        set_grad_none: `zero_grad()` drops the gradients, in place of filling them with zeros.
        max_grad_norm: clip all gradients together to this norm.
        use_nvlamb: apply the ratio in groups without decay too.

    >>> w = torch.ones(2, requires_grad=True)
    >>> w.sum().backward()
    >>> FusedLAMB([w], lr=0.25).step()
    >>> w.round(decimals=4).tolist()
    [0.75, 0.75]
    """

    # For subclasses with a step of their own.
    multi_tensor_l2norm = staticmethod(amp_C.multi_tensor_l2norm)
    multi_tensor_lamb = staticmethod(amp_C.multi_tensor_lamb)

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
        self._dummy_overflow_buf = self._new_flag()

    def _clipping(self, step: UpdatePlan) -> Tensor | None:
        squares = [batch.squared_norms() for batches in step.batches for batch in batches]
        if not squares:
            return None
        norm = torch.cat([part.to(squares[0].device) for part in squares]).sum().sqrt()
        return (norm / self.defaults["max_grad_norm"]).clamp(min=1).reciprocal()

    def fused_update(self, step: UpdatePlan) -> None:
        counts, clipping = self.count_step(step), self._clipping(step)
        for group, batch, settings in step.each(self, lambda group: rules.adam_settings(group, self.adam_w_mode)):
            assert clipping is not None
            means, variances = state_columns(self, batch.params, ["exp_avg", "exp_avg_sq"])
            weights, copies = self._weights_and_copies(batch)
            steps = [counts[id(group)]] * len(means)
            trust = bool(self.use_nvlamb or group["weight_decay"])
            factor = rules.with_factor(batch, clipping).factor
            columns, whole = (
                (batch.grads, weights, means, variances, copies),
                partial(shards.whole, params=batch.params),
            )
            kernels.lamb(*columns, steps, settings, trust, step.skip, factor, whole)
