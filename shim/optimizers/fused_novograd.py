from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.core.policy import HALVES
from shim.core.replicas import shards
from shim.core.update import rules
from shim.core.update.fused_base import FusedOptimizer
from shim.core.update.plan import KernelArgs, UpdatePlan
from shim.core.update.state import state_columns

_UNSET = -1.0  # a running norm before its first step, which only the device knows to have been taken


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad (Ginsburg et al., arXiv:1905.11286): Adam with one running gradient norm n for each tensor.

        n = sqrt(beta2 * n^2 + (1 - beta2) * |g|^2);  d = n / sqrt(1 - beta2^t) + eps
        w -= lr * (m / d + weight_decay * w), with m the bias-corrected mean of g

    n is kept as the parameter's `grad_norm`.

    Args:
        params: the parameters, or dicts that define groups of them.
        lr: the learning rate.
        bias_correction: False leaves m and n uncorrected.
        betas: how much of m and of n each step keeps.
        eps: added to the divisor d.
        weight_decay: the strength of the decay.
        amsgrad: must be False.
        reg_inside_moment: m follows g / d + weight_decay * w, and w -= lr * m.
        grad_averaging: False gives g the weight 1 in m, not 1 - beta1.
        norm_type: 2, or 0 to make n a running mean of max |g|.
        init_zero: n starts from 0, not from the first norm.
        set_grad_none: `zero_grad()` drops the gradients, in place of filling them with zeros.

    >>> w = torch.ones(1, requires_grad=True)
    >>> w.sum().backward()
    >>> FusedNovoGrad([w], lr=0.25, init_zero=True).step()
    >>> w.round(decimals=4).tolist()
    [0.75]
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        self._refuse_amsgrad(amsgrad)
        if norm_type not in (0, 2):
            self._refuse("norm_type", norm_type, "The choices are 2, and 0 for the largest magnitude")
        self.reg_inside_moment = reg_inside_moment
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        defaults.update(grad_averaging=grad_averaging, norm_type=norm_type, init_zero=init_zero)
        super().__init__(params, defaults, set_grad_none)

    def fused_update(self, step: UpdatePlan) -> None:
        counts, decoupled = self.count_step(step), not self.reg_inside_moment
        for group, batch, settings in step.each(self, lambda group: rules.adam_settings(group, decoupled)):
            start = 0.0 if group["init_zero"] else _UNSET
            means, kept = state_columns(self, batch.params, ["exp_avg"], {"grad_norm": start})
            device = batch.params[0].device
            before, fade = torch.stack([norm.to(device) for norm in kept]), settings[2]
            norms = self._norms(batch, group["norm_type"])
            old = torch.where(before == _UNSET, norms, before)
            if group["norm_type"] == 2:
                norms = ((1 - fade) * old.square() + fade * norms.square()).sqrt()
            else:
                norms = (1 - fade) * old + fade * norms
            if step.skip is not None:
                norms = torch.where(step.skip.to(device) != 0, before, norms)
            kernels.copy(norms.unbind(), kept)
            steps = [counts[id(group)]] * len(means)
            kernels.novograd(
                batch.grads, batch.weights, means, batch.half_weights, steps, norms, settings, step.skip, batch.factor
            )

    @staticmethod
    def _norms(batch: KernelArgs, norm_type: int) -> Tensor:
        if norm_type == 2:
            return batch.squared_norms().sqrt()
        device = batch.params[0].device
        dense = [grad.to_dense() if grad.numel() else grad.new_zeros(1) for grad in batch.grads]
        norms = torch.stack([torch.linalg.vector_norm(grad, math.inf).to(device, torch.float32) for grad in dense])
        norms = shards.whole(norms, batch.params, largest=True)
        return norms if batch.factor is None else norms * batch.factor.to(device)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes Apex's state, whose groups hold the norms as [half parameters', float parameters']."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            stepped = [param for param in group["params"] if param in self.state]
            for is_half, norms in zip((True, False), group.pop("exp_avg_sq", ()), strict=False):
                params = [param for param in stepped if (param.dtype in HALVES) == is_half]
                for param, norm in zip(params, () if norms is None else norms, strict=False):
                    self.state[param]["grad_norm"] = norm.to(param.device, torch.float32, copy=True)
