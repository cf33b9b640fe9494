"""Layer-wise adaptive rates, after You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks"."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shim import kernels


class LARC:
    """Wraps an optimizer, and gives each tensor a rate in proportion to its weights' norm over its gradient's.

    For each tensor whose two norms are not zero::

        r = trust_coefficient * |w| / (|g| + weight_decay * |w| + eps)
        g = (min(r / lr, 1) if clip else r) * (g + weight_decay * w)

    The wrapped optimizer, `optim`, then steps without weight decay. Everything but `step` is `optim`'s own.
    """

    def __init__(self, optimizer: Any, trust_coefficient: float = 0.02, clip: bool = True, eps: float = 1e-8) -> None:
        self.optim = optimizer
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    def __getattr__(self, name: str) -> Any:
        if name == "optim" or name.startswith("__"):  # asked for while unpickling, before `optim` is set
            raise AttributeError(name)
        return getattr(self.optim, name)

    def __repr__(self) -> str:
        return f"LARC({self.optim!r}, trust_coefficient={self.trust_coefficient}, clip={self.clip}, eps={self.eps})"

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            by_device = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_device[weight.device].append(weight)
            for weights in by_device.values():
                self._rescale(weights, group["lr"], group.get("weight_decay", 0))
        decays = [(group, group["weight_decay"]) for group in self.param_groups if "weight_decay" in group]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0.0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay
        return loss

    @torch.no_grad()
    def _rescale(self, weights: list[Any], lr: float | Tensor, decay: float) -> None:
        grads = [weight.grad for weight in weights]
        weight_norms, grad_norms = kernels.squared_norms(weights).sqrt(), kernels.squared_norms(grads).sqrt()
        rates = self.trust_coefficient * weight_norms / (grad_norms + decay * weight_norms + self.eps)
        if self.clip:
            rates = (rates / lr).clamp(max=1)
        adapted = (weight_norms != 0) & (grad_norms != 0)
        for weight, grad, rate, decays in zip(weights, grads, rates.where(adapted, 1), adapted, strict=True):
            if decay:
                grad.addcmul_(weight, decays, value=decay)
            grad.mul_(rate)
