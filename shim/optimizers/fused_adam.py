from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shim import amp_C, kernels
from shim.core import tensor_lists
from shim.core.update import rules
from shim.core.update.fused_base import FusedOptimizer
from shim.core.update.plan import KernelArgs, UpdatePlan
from shim.core.update.state import as_scalar, state_columns
from shim.torch_private.autocast import untraced
from shim.torch_private.optim import accept_grad_scaler


@dataclass(frozen=True)
class _MeasuredPlan(UpdatePlan):
    """A plan from a caller that may have taken each group's gradient norm already."""

    norms: Sequence[Tensor] = ()


class FusedAdam(FusedOptimizer):
    """Adam (Kingma and Ba, arXiv:1412.6980), by default with decoupled decay (Loshchilov and Hutter, arXiv:1711.05101).

        u = m / (sqrt(v) + eps), with m and v the bias-corrected moments of g;  w -= lr * (u + weight_decay * w)

    The step count is `group["step"]`. Until August 2019 Apex had another rule, which applies if you pass
    `max_grad_norm` or `eps_inside_sqrt`, or wrap the optimizer in `shim.optimizers.FP16_Optimizer`:

        w -= lr * sqrt(1 - beta2^t) / (1 - beta1^t) * (m / (sqrt(v) + eps) + weight_decay * w), with m and v uncorrected

    `step` also takes the keywords of that time: `grads` in place of the parameters' own, `output_params` that get the
    rounded weights, the `scale` that is on the gradients, and each group's `grad_norms` at that scale.

    Args:
        params: the parameters, or dicts that define groups of them.
        lr: the learning rate.
        bias_correction: False leaves out the factors with t.
        betas: how much of m and of v each step keeps.
        eps: added to the root of v.
        adam_w_mode: False adds the decay to g, as `torch.optim.Adam` does.
        weight_decay: the strength of the decay.
        amsgrad: must be False.
        set_grad_none: `zero_grad()` drops the gradients, in place of filling them with zeros.
        capturable: on a GPU `group["lr"]` is a tensor, so a CUDA graph of the step follows a scheduler. A
            `torch.amp.GradScaler` leaves the unscaling and skipping to this optimizer, which can take half gradients.
        master_weights: with `capturable`, keep a float32 copy of each half parameter in the state.
        max_grad_norm: clip each group's gradients to this norm. 0 is no clipping.
        eps_inside_sqrt: divide by sqrt(v + eps).

    >>> w = torch.ones(2, requires_grad=True)
    >>> w.sum().backward()
    >>> FusedAdam([w], lr=0.25).step()
    >>> w.round(decimals=4).tolist()
    [0.75, 0.75]
    """

    # For subclasses with a step of their own, as fairseq's and NeMo's.
    multi_tensor_adam = staticmethod(amp_C.multi_tensor_adam)
    multi_tensor_adam_capturable = staticmethod(amp_C.multi_tensor_adam_capturable)
    multi_tensor_adam_capturable_master = staticmethod(amp_C.multi_tensor_adam_capturable_master)

    _rule_of_2019 = False
    _eps_inside_sqrt = False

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
        max_grad_norm: float | None = None,
        eps_inside_sqrt: bool | None = None,
    ) -> None:
        self._refuse_amsgrad(amsgrad)
        if master_weights and not capturable:
            self._refuse("master_weights", master_weights, "It needs capturable=True; or use amp.initialize at O2")
        self.adam_w_mode = int(adam_w_mode)
        self.capturable = capturable
        self.master_weights = master_weights
        defaults = dict(lr=lr, bias_correction=bias_correction, betas=betas, eps=eps, weight_decay=weight_decay)
        if max_grad_norm is not None or eps_inside_sqrt is not None:
            self.use_rule_of_2019()
            self._eps_inside_sqrt = bool(eps_inside_sqrt)
            defaults["max_grad_norm"] = max_grad_norm or 0.0
        super().__init__(params, defaults, set_grad_none)
        self._dummy_overflow_buf = self._new_flag()
        if capturable:
            accept_grad_scaler(self)

    def use_rule_of_2019(self) -> None:
        """Step as Apex's FusedAdam did until August 2019."""
        remedy = "The FusedAdam of 2019, which max_grad_norm, eps_inside_sqrt or FP16_Optimizer asks for, lacks it"
        if not self.adam_w_mode:
            self._refuse("adam_w_mode", False, remedy)
        if self.master_weights:
            self._refuse("master_weights", True, remedy)
        self._rule_of_2019, self.counts_by_group = True, False

    @property
    def param_groups_master(self) -> list[dict[str, list[Tensor | None]]]:
        """For each group, its parameters' float32 copies. They are None without `master_weights`."""
        if not self.master_weights:
            return [{"params": [None] * len(group["params"])} for group in self.param_groups]
        for group in self.param_groups:
            if group["params"]:  # subclasses take a state that has any entry for one that has the moments
                state_columns(self, list(group["params"]), ["exp_avg", "exp_avg_sq"])
        return [{"params": list(map(self._own_master, group["params"]))} for group in self.param_groups]

    def fused_update(self, step: UpdatePlan) -> None:
        if self._rule_of_2019:
            rules.early_adam(self, self._clipped(step), self._settings_of_2019)
            return
        counts = self.count_step(step)
        for group, batch, settings in step.each(self, lambda group: rules.adam_settings(group, self.adam_w_mode)):
            means, variances = state_columns(self, batch.params, ["exp_avg", "exp_avg_sq"])
            weights, copies = self._weights_and_copies(batch)
            steps = [counts[id(group)]] * len(weights)
            kernels.adam(batch.grads, weights, means, variances, copies, steps, settings, step.skip, batch.factor)

    def _settings_of_2019(self, group: dict[str, Any]) -> kernels.EarlyAdamSettings:
        return rules.early_adam_settings(group, group["bias_correction"], eps_inside_sqrt=self._eps_inside_sqrt)

    def _clipped(self, step: UpdatePlan) -> UpdatePlan:
        """The plan, with each group's clipping in the factors by which the kernels multiply its gradients."""
        norms, clipped = getattr(step, "norms", ()), []
        for index, (group, batches) in enumerate(zip(self.param_groups, step.batches, strict=True)):
            if batches and group.get("max_grad_norm", 0) > 0:
                squares = [norms[index].square().reshape(1)] if norms else [batch.squared_norms() for batch in batches]
                _, clip = kernels.clip_factor(squares, group["max_grad_norm"])
                batches = [rules.with_factor(batch, clip) for batch in batches]
            clipped.append(batches)
        return replace(step, batches=clipped)

    @untraced
    def _step_with(
        self,
        grad_scaler: torch.amp.GradScaler | None = None,
        grads: Iterable[Any] | None = None,
        output_params: Iterable[Any] | None = None,
        scale: float | None = None,
        grad_norms: Sequence[float | Tensor] | None = None,
    ) -> None:
        if all(option is None for option in (grads, output_params, scale, grad_norms)):
            super()._step_with(grad_scaler)
            return
        params = [group["params"] for group in self.param_groups]
        device = next(param.device for group in params for param in group)
        factor = as_scalar(1 / (1.0 if scale is None else scale), device)
        grads = list(map(tensor_lists.grads, params)) if grads is None else self._by_group("grads", grads)
        outputs = params if output_params is None else self._by_group("output_params", output_params)
        batches = [
            [KernelArgs(weights, present, None if output_params is None else copies, factor)] if weights else []
            for present, weights, copies in map(tensor_lists.drop_none_rows, grads, params, outputs)
        ]
        norms = [] if grad_norms is None else [as_scalar(norm, device) * factor for norm in grad_norms]
        self.fused_update(_MeasuredPlan(batches, norms=norms))

    def _by_group(self, name: str, tensors: Iterable[Any]) -> list[list[Any]]:
        """One list for each group. A flat list stands for the only group."""
        given = list(tensors)
        groups = given if given and isinstance(given[0], list) else [given]
        found, wanted = list(map(len, groups)), [len(group["params"]) for group in self.param_groups]
        if found != wanted:
            raise ValueError(f"{name} has lists of {found} tensors, but the parameter groups have {wanted}.")
        return groups

    def _unmatched(self, saved_group: dict[str, Any]) -> list[str]:
        decoupled = saved_group.get("decoupled_weight_decay", self.adam_w_mode)
        differs = saved_group.get("weight_decay") and bool(decoupled) != bool(self.adam_w_mode)
        return super()._unmatched(saved_group) + (["decoupled_weight_decay (adam_w_mode)"] if differs else [])
