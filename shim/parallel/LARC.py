"""Layer-wise adaptive rates, after You, Gitman and Ginsburg, "Large Batch Training of Convolutional Networks"."""

from collections import defaultdict
from collections.abc import Callable
from inspect import isroutine
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shim import kernels
from shim.core.replicas import shards
from shim.torch_private.grad_scaler import NeedsUnscaledGrads


class LARC(NeedsUnscaledGrads, Optimizer):
    """Wraps an optimizer, and gives each tensor a rate in proportion to its weights' norm over its gradient's.

    For each tensor whose two norms are not zero::

        r = trust_coefficient * |w| / (|g| + weight_decay * |w| + eps)
        g = (min(r / lr, 1) if clip else r) * (g + weight_decay * w)

    The wrapped optimizer, `optim`, then steps without weight decay. Everything but `step` is `optim`'s own.
    It is an Optimizer only so that schedulers accept it.

    Args:
        optimizer: the one to wrap.
        trust_coefficient: the size of a step, as a share of the weights' norm.
        clip: r is a ceiling on the learning rate. False makes it a factor of that rate.
        eps: keeps the divisor above 0.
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

    def __getstate__(self) -> dict[str, Any]:
        """Without what schedulers and `amp.initialize` put on the instance, which is tied to the original."""
        added = "_shim", "_amp"
        return {name: value for name, value in vars(self).items() if not (isroutine(value) or name.startswith(added))}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return f"LARC({self.optim!r}, trust_coefficient={self.trust_coefficient}, clip={self.clip}, eps={self.eps})"

    @property  # type: ignore[override]
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            by_device = defaultdict(list)
            for param, grad in zip(group["params"], shards.grads(group["params"]), strict=True):
                if grad is not None:
                    by_device[param.device].append((param, grad))
            for rows in by_device.values():
                self._rescale(*map(list, zip(*rows, strict=True)), lr=group["lr"], decay=group.get("weight_decay", 0))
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
    def _rescale(self, params: list[Tensor], grads: list[Tensor], *, lr: float | Tensor, decay: float) -> None:
        weights = shards.local(params)
        weight_norms, grad_norms = (shards.whole(kernels.squared_norms(x), params).sqrt() for x in (weights, grads))
        rates = self.trust_coefficient * weight_norms / (grad_norms + decay * weight_norms + self.eps)
        if self.clip:
            rates = (rates / lr).clamp(max=1)
        adapted = (weight_norms != 0) & (grad_norms != 0)
        for weight, grad, rate, decays in zip(weights, grads, rates.where(adapted, 1), adapted, strict=True):
            if decay:
                grad.addcmul_(weight, decays, value=decay)
            grad.mul_(rate)
