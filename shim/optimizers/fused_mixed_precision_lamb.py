from __future__ import annotations

from typing import Any

import torch

from shim.optimizers.fused_lamb import FusedLAMB
from shim.torch_private.optim import accept_grad_scaler


class FusedMixedPrecisionLamb(FusedLAMB):
    """FusedLAMB for a model that the script has made half itself, and trains with `torch.amp.GradScaler`.

    GradScaler leaves the unscaling and skipping to it, and on a GPU `group["lr"]` is a tensor.

    Args:
        params: the parameters, or dicts that define groups of them.
        lr: the learning rate.
        step: how many steps count as taken already.
        bias_correction: False leaves the moments uncorrected.
        betas: how much of each moment a step keeps.
        eps: added to the root of the second moment.
        weight_decay: the strength of the decay.
        amsgrad: must be False.
        adam_w_mode: False adds the decay to the gradient, not to the update.
        grad_averaging: False gives the gradient the weight 1 in the mean, not 1 - beta1.
        max_grad_norm: clip all gradients together to this norm.
        use_nvlamb: scale the update to the weight's norm in groups without decay too.
        reduced_precision_dtype: the parameters' half dtype. If given, each is updated through a float32 copy, which
            is part of the state.

    >>> w = torch.ones(2, dtype=torch.bfloat16, requires_grad=True)
    >>> w.sum().backward()
    >>> FusedMixedPrecisionLamb([w], lr=0.25, reduced_precision_dtype=torch.bfloat16).step()
    >>> w.tolist()
    [0.75, 0.75]
    """

    capturable = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        step: int = 0,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        adam_w_mode: bool = True,
        grad_averaging: bool = True,
        max_grad_norm: float = 1.0,
        use_nvlamb: bool = False,
        reduced_precision_dtype: torch.dtype | None = None,
    ) -> None:
        options = lr, bias_correction, betas, eps, weight_decay, amsgrad, adam_w_mode, grad_averaging
        super().__init__(params, *options, max_grad_norm=max_grad_norm, use_nvlamb=use_nvlamb)
        self.reduced_precision_dtype = reduced_precision_dtype
        for group in (self.defaults, *self.param_groups):
            group.setdefault("step", step)
        accept_grad_scaler(self)

    @property
    def master_weights(self) -> bool:  # type: ignore[override]
        return self.reduced_precision_dtype is not None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "reduced_precision_dtype": self.reduced_precision_dtype}
