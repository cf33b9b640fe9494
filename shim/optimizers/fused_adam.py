from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shim import amp_C, kernels
from shim.core import updates
from shim.core.fused import FusedOptimizer
from shim.core.policy import HALVES
from shim.torch_private.optim import accept_grad_scaler


class FusedAdam(FusedOptimizer):
    """Adam (Kingma and Ba, arXiv:1412.6980), by default with decoupled decay (Loshchilov and Hutter, arXiv:1711.05101).

        u = m / (sqrt(v) + eps), with m and v the bias-corrected moments of g;  w -= lr * (u + weight_decay * w)

    Without `adam_w_mode` the decay is added to g instead. The step count is `group["step"]`.
    With `capturable`, a `torch.amp.GradScaler` leaves the unscaling and skipping to this optimizer, which lets it
    take half gradients; `master_weights` then keeps a float32 copy of each half parameter in the state.

    >>> w = torch.ones(2, requires_grad=True)
    >>> w.sum().backward()
    >>> FusedAdam([w], lr=0.25).step()
    >>> w.round(decimals=4).tolist()
    [0.75, 0.75]
    """

    multi_tensor_adam = staticmethod(amp_C.multi_tensor_adam)  # for subclasses with a step of their own

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        self._refuse_amsgrad(amsgrad)
        if master_weights and not capturable:
            self._refuse("master_weights", master_weights, "It needs capturable=True; or use amp.initialize at O2")
        self.adam_w_mode = int(adam_w_mode)
        self.capturable = capturable
        self.master_weights = master_weights
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        super().__init__(params, defaults, set_grad_none)
        device = next((p.device for group in self.param_groups for p in group["params"]), None)
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int32, device=device)
        if capturable:
            accept_grad_scaler(self)

    def fused_update(self, step: updates.Step) -> None:
        counts = self.count_step(step)
        for group, batch, settings in step.each(self, lambda group: updates.adam_settings(group, self.adam_w_mode)):
            means, variances = updates.state_columns(self, batch.params, ["exp_avg", "exp_avg_sq"])
            weights, copies = batch.params, batch.copies
            if self.master_weights and copies is None:
                weights, copies = list(map(self._own_master, weights)), weights
            steps = [counts[id(group)]] * len(weights)
            kernels.adam(batch.grads, weights, means, variances, copies, steps, settings, step.skip, batch.factor)

    def _own_master(self, param: Tensor) -> Tensor:
        if param.dtype not in HALVES:
            return param
        state = self.state[param]
        if "master" not in state:
            state["master"] = param.detach().float()
        return state["master"]
