"""The cost of the AdamW that transformers had: a Python loop with eight small kernels for each tensor."""

from __future__ import annotations

from typing import Any

import torch


class LoopingAdamW(torch.optim.Optimizer):
    """The rule of `shim.optimizers.transformers_adamw.AdamW`, which `--fast` puts in the place of that loop."""

    def __init__(self, params: Any, lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight not in self.state:
                self.state[weight] = {"t": 0, "m": torch.zeros_like(weight), "v": torch.zeros_like(weight)}
            state, grad = self.state[weight], weight.grad
            state["t"] += 1
            state["m"].mul_(0.9).add_(grad, alpha=0.1)
            state["v"].mul_(0.999).addcmul_(grad, grad, value=0.001)
            size = group["lr"] * (1 - 0.999 ** state["t"]) ** 0.5 / (1 - 0.9 ** state["t"])
            weight.addcdiv_(state["m"], state["v"].sqrt().add_(1e-6), value=-size)
            weight.add_(weight, alpha=-group["lr"] * group["weight_decay"])
