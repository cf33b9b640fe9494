from __future__ import annotations

from typing import Any

from shim import optimizers


class FusedAdam(optimizers.FusedAdam):
    """`shim.optimizers.FusedAdam` with its rule of 2019, and with the order of arguments of that time.

    Args:
        params: the parameters, or dicts that define groups of them.
        lr: the learning rate.
        bias_correction: False leaves the step size uncorrected.
        betas: how much of each moment a step keeps.
        eps: added to the root of the uncorrected second moment.
        eps_inside_sqrt: add `eps` under that root.
        weight_decay: the strength of the decay.
        max_grad_norm: clip each group's gradients to this norm. 0 is no clipping.
        amsgrad: must be False.
        use_mt: has no effect, since a step always takes many tensors at once.
        amp_scale_adjustment: has no effect, since `amp.scale_loss` unscales the gradients itself.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        amsgrad: bool = False,
        use_mt: bool = False,
        amp_scale_adjustment: float = 1.0,
    ) -> None:
        of_2019: dict[str, Any] = dict(max_grad_norm=max_grad_norm, eps_inside_sqrt=eps_inside_sqrt)
        super().__init__(params, lr, bias_correction, betas, eps, weight_decay=weight_decay, amsgrad=amsgrad, **of_2019)
