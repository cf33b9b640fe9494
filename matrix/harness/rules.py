"""The oracle's loss scale and optimizers."""

import torch

from matrix.harness.program import OPTIMIZERS


class Scale:
    def __init__(self, setting: float | str, window: int) -> None:
        self.dynamic = setting == "dynamic"
        self.value = 2.0**16 if self.dynamic else float(setting)
        self.window, self.clean = window, 0

    def update(self, overflow: bool, finite_loss: bool) -> bool:
        """Count a pass, and say whether it costs a step."""
        if self.dynamic and overflow:
            lowest = 0.0 if finite_loss else min(self.value, 1.0)  # no scale cures a loss that is not finite
            self.value, self.clean = max(self.value / 2, lowest), 0
            return True
        self.clean += 1
        if self.dynamic and self.clean == self.window:
            self.value, self.clean = min(self.value * 2, 2.0**24), 0
        return False


class Float32Rule:
    """An optimizer as the fused ones are specified: float32 arithmetic and state, and one step count a group."""

    def __init__(self, groups: list[dict], rule, options: dict) -> None:
        self.param_groups, self.rule, self.options = groups, rule, options
        self.state: dict[torch.Tensor, dict] = {}

    def add_param_group(self, group: dict) -> None:
        self.param_groups.append(group)

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            for weight in group["params"]:
                if weight.grad is not None:
                    state = self.state.setdefault(weight, {"m": 0.0, "v": 0.0})
                    update = self.rule(weight.float(), weight.grad.float(), state, group["step"], **self.options)
                    weight.copy_(weight.float() - group["lr"] * update)


def sgd(w, g, state, step, momentum, weight_decay, materialize_master_grads=True):
    state["m"] = momentum * state["m"] + g + weight_decay * w
    return state["m"]


def adam(w, g, state, step, betas, eps, weight_decay):
    state["m"] = betas[0] * state["m"] + (1 - betas[0]) * g
    state["v"] = betas[1] * state["v"] + (1 - betas[1]) * g * g
    m, v = state["m"] / (1 - betas[0] ** step), state["v"] / (1 - betas[1] ** step)
    return m / (v.sqrt() + eps) + weight_decay * w


def reference_optimizer(name: str, groups: list[dict]) -> Float32Rule | torch.optim.Optimizer:
    if name.startswith("Fused"):
        return Float32Rule(groups, adam if name == "FusedAdam" else sgd, OPTIMIZERS[name])
    return getattr(torch.optim, name)(groups, **OPTIMIZERS[name])
