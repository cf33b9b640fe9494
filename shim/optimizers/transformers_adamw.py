"""The AdamW that transformers had until 4.50, on shim's kernels."""

from __future__ import annotations

from typing import Any

from torch.optim import Optimizer

from shim import kernels
from shim.core.update import adopted, rules
from shim.core.update.fused_base import FusedOptimizer
from shim.core.update.plan import UpdatePlan
from shim.optimizers.recognize_adamw import steps_like
from shim.torch_private.optim import takes_hooks


class AdamW(FusedOptimizer):
    """Adam with decoupled decay, by transformers' arithmetic, which is not that of `torch.optim.AdamW`.

        w -= lr * sqrt(1 - beta2^t) / (1 - beta1^t) * m / (sqrt(v) + eps);  then w -= lr * weight_decay * w

    m and v are the uncorrected moments of g, and each parameter counts its own steps t. Its state dict is
    transformers', so checkpoints cross in both directions.

    Args:
        params: the parameters, or dicts that define groups of them.
        lr: the learning rate.
        betas: how much of m and of v each step keeps.
        eps: added to the root of the uncorrected v.
        weight_decay: the share of each weight, times `lr`, that is taken off after the update.
        correct_bias: False leaves out the two factors with t, as the original BERT did.
        no_deprecation_warning: has no effect, since this class never warns.

    >>> w = torch.ones(2, requires_grad=True)
    >>> w.sum().backward()
    >>> AdamW([w], lr=0.25, weight_decay=0.4).step()
    >>> [round(value, 3) for value in w.tolist()]
    [0.675, 0.675]
    """

    counts_by_group = False

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
        correct_bias: bool = True,
        no_deprecation_warning: bool = False,
    ) -> None:
        defaults = dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, correct_bias=correct_bias)
        super().__init__(params, defaults, set_grad_none=True)

    def fused_update(self, step: UpdatePlan) -> None:
        _update(self, step)


def adopt(optimizer: Any) -> bool:
    """Put an AdamW of transformers 2 to 4 or pytorch-transformers, or a copy of that class, on shim's kernels.

    The optimizer keeps its class, its state and its hooks. The kernels take over where they would for torch's AdamW:
    after `amp.initialize` at any level but O0, for dense float32 parameters or masters.

    Returns:
        Whether it was adopted. Any other optimizer is left as it is, and so is one whose `step` was changed.
    """
    if not isinstance(optimizer, Optimizer) or not takes_hooks(optimizer) or not steps_like(optimizer, AdamW):
        return False
    adopted.adopt(optimizer, _update)
    return True


def _update(optimizer: Optimizer, step: UpdatePlan) -> None:
    rules.early_adam(optimizer, step, _settings)


def _settings(group: dict[str, Any]) -> kernels.EarlyAdamSettings:
    return rules.early_adam_settings(group, group["correct_bias"], decay_after_update=True)
