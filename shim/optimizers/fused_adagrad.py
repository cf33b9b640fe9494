from __future__ import annotations

from typing import Any

from shim import kernels
from shim.core import updates
from shim.core.fused import FusedOptimizer


class FusedAdagrad(FusedOptimizer):
    """Adagrad (Duchi, Hazan and Singer, "Adaptive Subgradient Methods", 2011).

        g += weight_decay * w;  sum += g^2;  w -= lr * g / (sqrt(sum) + eps)

    `adagrad_w_mode` adds the decay to the step, not to g.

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

    def fused_update(self, step: updates.Step) -> None:
        for _, batch, settings in step.each(self, self._settings):
            (totals,) = updates.state_columns(self, batch.params, ["sum"])
            kernels.adagrad(batch.grads, batch.params, totals, batch.copies, settings, step.skip, batch.factor)
