"""A float64 reference for Adam with its bias correction in the step size, written as a loop over the tensors."""

import math

import torch


class LoopAdamW(torch.optim.Optimizer):
    """transformers' arithmetic and state, in its vocabulary."""

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0, correct_bias=True):
        super().__init__(
            params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, correct_bias=correct_bias)
        )

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            (first, second), lr = group["betas"], group["lr"]
            for weight in group["params"]:
                if weight.grad is not None:
                    state = self.state[weight]
                    if len(state) == 0:
                        state["step"] = 0
                        state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(weight), torch.zeros_like(weight)
                    t = state["step"] = state["step"] + 1
                    mean = state["exp_avg"] = first * state["exp_avg"] + (1 - first) * weight.grad
                    square = state["exp_avg_sq"] = (
                        second * state["exp_avg_sq"] + (1 - second) * weight.grad * weight.grad
                    )
                    correction = math.sqrt(1 - second**t) / (1 - first**t) if group["correct_bias"] else 1
                    weight -= lr * correction * mean / (square.sqrt() + group["eps"])
                    weight -= lr * group["weight_decay"] * weight


def adam_of_2019(weights, grads_by_step, lr, eps, decay, max_norm, corrected=True, inside=False):
    """One group's weights after these steps, with betas of 0.9 and 0.999."""
    w = torch.cat([weight.detach().double().flatten() for weight in weights])
    m = v = torch.zeros_like(w)
    for t, grads in enumerate(grads_by_step, 1):
        g = torch.cat([grad.double().flatten() for grad in grads])
        g = g / max(1, (g.norm() + 1e-6) / max_norm) if max_norm else g
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        step_size = lr * math.sqrt(1 - 0.999**t) / (1 - 0.9**t) if corrected else lr
        w = w - step_size * (m / ((v + eps).sqrt() if inside else v.sqrt() + eps) + decay * w)
    return w.float()
