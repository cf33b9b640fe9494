from __future__ import annotations

from typing import Any

from shim.core.update import rules
from shim.core.update.fused_base import FusedOptimizer
from shim.core.update.plan import UpdatePlan


class FusedSGD(FusedOptimizer):
    """SGD as in `torch.optim.SGD` (Sutskever et al., "On the importance of initialization and momentum", 2013).

        g += weight_decay * w;  b = momentum * b + (1 - dampening) * g, or g at first;  w -= lr * b

    Args:
        params: the parameters, or dicts that define groups of them.
        lr: the learning rate. It may be left out if every group has its own.
        momentum: how much of b each step keeps.
        dampening: the share of g that is left out of b.
        weight_decay: the strength of the decay.
        nesterov: step along g + momentum * b.
        wd_after_momentum: add the decay to the step, not to g.
        materialize_master_grads: has no effect, since the masters always have their gradients.
        set_grad_none: `zero_grad()` drops the gradients, in place of filling them with zeros.

    >>> w = torch.ones(2, requires_grad=True)
    >>> w.sum().backward()
    >>> FusedSGD([w], lr=0.25).step()
    >>> w.tolist()
    [0.75, 0.75]
    """

    def __init__(
        self,
        params: Any,
        lr: float | None = None,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool = False,
    ) -> None:
        if nesterov and (momentum <= 0 or dampening != 0):
            self._refuse("nesterov", nesterov, "It needs a positive momentum and no dampening")
        self.wd_after_momentum = wd_after_momentum
        self.materialize_master_grads = materialize_master_grads
        defaults = dict(lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay, nesterov=nesterov)
        super().__init__(params, defaults, set_grad_none)

    def fused_update(self, step: UpdatePlan) -> None:
        rules.sgd(self, step, self.wd_after_momentum)
