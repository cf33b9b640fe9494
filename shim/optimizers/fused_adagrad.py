from __future__ import annotations

from typing import Any

import torch

from shim import kernels
from shim.core.update.fused_base import FusedOptimizer
from shim.core.update.plan import UpdatePlan
from shim.core.update.state import state_columns


class FusedAdagrad(FusedOptimizer):
    """Adagrad (Duchi, Hazan and Singer, "Adaptive Subgradient Methods", 2011).

        g += weight_decay * w;  sum += g^2;  w -= lr * g / (sqrt(sum) + eps)

    Args:
        params: the parameters, or dicts that define groups of them.
        lr: the learning rate.
        eps: added to the root of the sum.
        weight_decay: the strength of the decay.
        set_grad_none: `zero_grad()` drops the gradients, in place of filling them with zeros.
        adagrad_w_mode: add the decay to the step, not to g.

    >>> w = torch.ones(2, requires_grad=True)
    >>> w.sum().backward()
    >>> FusedAdagrad([w], lr=0.25).step()
    >>> w.tolist()
    [0.75, 0.75]
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        self.adagrad_w_mode = int(adagrad_w_mode)
        super().__init__(params, dict(lr=lr, eps=eps, weight_decay=weight_decay), set_grad_none)

    def _settings(self, group: dict[str, Any]) -> kernels.AdagradSettings:
        return kernels.AdagradSettings(group["lr"], group["eps"], group["weight_decay"], bool(self.adagrad_w_mode))

    def fused_update(self, step: UpdatePlan) -> None:
        self.count_step(step)  # for torch.optim.Adagrad, which may load this state
        for _, batch, settings in step.each(self, self._settings):
            (totals,) = state_columns(self, batch.params, ["sum"])
            kernels.adagrad(batch.grads, batch.weights, totals, batch.half_weights, settings, step.skip, batch.factor)

    def state_dict(self) -> dict[str, Any]:
        """With what `torch.optim.Adagrad` needs too: its `lr_decay`, and a state for parameters that had no step."""
        saved = super().state_dict()
        for group, packed in zip(self.param_groups, saved["param_groups"], strict=True):
            packed["lr_decay"] = 0
            for param, key in zip(group["params"], packed["params"], strict=True):
                if not saved["state"].get(key):
                    saved["state"][key] = {"step": 0, "sum": torch.zeros_like(param, dtype=torch.float32)}
        return saved
