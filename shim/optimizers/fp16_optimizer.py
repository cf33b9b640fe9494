"""The FP16_Optimizer that `apex.optimizers` had in 2019, and that scripts of BERT's time wrap FusedAdam in."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.apex_C import unflatten
from shim.core import tensor_lists
from shim.core.policy import OptionError, positive_scale
from shim.optimizers.fused_adam import FusedAdam

_SCHEDULE = {"init_scale": 2.0**16, "scale_factor": 2, "scale_window": 1000}
_ALWAYS_SAVED = ("dynamic_loss_scale", "cur_scale", "cur_iter")
_SAVED_IF_DYNAMIC = ("last_overflow_iter", "scale_factor", "scale_window")


class FP16_Optimizer:
    """Master weights and loss scaling round a FusedAdam, for a model that the script has made half itself.

    Call `backward(loss)` in place of `loss.backward()`. The gradients stay scaled and on the model: `step` unscales,
    clips and applies them in one kernel, or skips if any is not finite. For other optimizers there is
    `shim.fp16_utils.FP16_Optimizer`.

    Args:
        init_optimizer: a FusedAdam. Its groups get the masters, and it steps by its rule of 2019 from now on.
        static_loss_scale: the scale, unless it is dynamic.
        dynamic_loss_scale: start at 2^16, halve at each overflow down to 1, and double after 1000 clean steps.
        dynamic_loss_args: other values for `init_scale`, `scale_factor` and `scale_window`.
        verbose: print a line for each skipped step.
    """

    def __init__(
        self,
        init_optimizer: FusedAdam,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        if not isinstance(init_optimizer, FusedAdam):
            raise OptionError(
                f"This FP16_Optimizer wraps only FusedAdam, not {type(init_optimizer).__name__}. "
                "The one in fp16_utils takes any optimizer."
            )
        schedule = {**_SCHEDULE, **(dynamic_loss_args or {})}
        if unknown := sorted(schedule.keys() - _SCHEDULE.keys()):
            raise OptionError(f"dynamic_loss_args has the unknown keys {unknown}. The choices are {list(_SCHEDULE)}.")
        first_scale = schedule["init_scale"] if dynamic_loss_scale else static_loss_scale
        self.cur_scale = positive_scale("The loss scale", first_scale)
        self.scale_factor, self.scale_window = schedule["scale_factor"], schedule["scale_window"]
        self.cur_iter, self.last_overflow_iter = 0, -1
        self.optimizer, self.dynamic_loss_scale, self.verbose = init_optimizer, dynamic_loss_scale, verbose
        init_optimizer.use_rule_of_2019()

        self.fp16_groups = [group["params"] for group in self.param_groups]
        #: Each group's masters are views of one of these, which scripts save and load themselves.
        self.fp32_groups_flat = list(map(_flat_float32, self.fp16_groups))
        self.fp32_groups = list(map(unflatten, self.fp32_groups_flat, self.fp16_groups))
        for group, masters in zip(self.param_groups, self.fp32_groups, strict=True):
            for weight, master in zip(group["params"], masters, strict=True):
                if weight in self.state:
                    self.state[master] = self.state.pop(weight)
            group["params"] = masters

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    @property
    def state(self) -> Any:
        return self.optimizer.state

    @state.setter
    def state(self, value: Any) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    def zero_grad(self, set_grads_to_None: bool = True) -> None:
        for weights in self.fp16_groups:
            (tensor_lists.clear_grads if set_grads_to_None else tensor_lists.zero_grads)(weights)

    def backward(self, loss: Tensor) -> None:
        (loss.float() * self.cur_scale).backward()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        norms = [
            math.sqrt(kernels.squared_norms(tensor_lists.present_grads(weights)).sum()) for weights in self.fp16_groups
        ]
        overflow = not math.isfinite(sum(norms))
        if not overflow:
            grads = list(map(tensor_lists.grads, self.fp16_groups))
            self.optimizer.step(grads=grads, output_params=self.fp16_groups, scale=self.cur_scale, grad_norms=norms)
        self._update_scale(overflow)
        return loss

    def _update_scale(self, overflow: bool) -> None:
        if overflow and self.verbose:
            print(f"Gradient overflow.  Skipping step {self.cur_iter}, at a loss scale of {self.cur_scale}")
        if self.dynamic_loss_scale and overflow:
            self.cur_scale, self.last_overflow_iter = max(self.cur_scale / self.scale_factor, 1), self.cur_iter
        elif self.dynamic_loss_scale and (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1

    def state_dict(self) -> dict[str, Any]:
        return {
            **{name: getattr(self, name) for name in _saved_names(self.dynamic_loss_scale)},
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_groups_flat": self.fp32_groups_flat,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the scale, the optimizer and the masters, also from Apex's state. Load the model's own as well."""
        if "fp32_groups" in state_dict:  # as apex.contrib saved them
            state_dict = {**state_dict, "fp32_groups_flat": list(map(_flat_float32, state_dict["fp32_groups"]))}
        names = _saved_names(state_dict.get("dynamic_loss_scale", False))
        if missing := [key for key in (*names, "optimizer_state_dict", "fp32_groups_flat") if key not in state_dict]:
            raise ValueError(f"This is not the state of an optimizers.FP16_Optimizer: it lacks {missing}.")
        found, wanted = (list(map(len, flats)) for flats in (state_dict["fp32_groups_flat"], self.fp32_groups_flat))
        if found != wanted:
            raise ValueError(f"The saved groups have {found} weights, but this optimizer's have {wanted}.")
        self.optimizer.load_state_dict(_by_parameter(state_dict["optimizer_state_dict"], self.fp32_groups))
        vars(self).update({name: state_dict[name] for name in names})
        for flat, saved in zip(self.fp32_groups_flat, state_dict["fp32_groups_flat"], strict=True):
            flat.copy_(saved.detach())


def _saved_names(dynamic: bool) -> tuple[str, ...]:
    return _ALWAYS_SAVED + _SAVED_IF_DYNAMIC if dynamic else _ALWAYS_SAVED


def _flat_float32(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().float().reshape(-1) for tensor in tensors]) if tensors else torch.empty(0)


def _by_parameter(saved: dict[str, Any], groups: list[list[Tensor]]) -> dict[str, Any]:
    """A FusedAdam's state dict with an entry for each master. In 2019 Apex had one flat entry for each group."""
    if any(len(group["params"]) != 1 for group in saved["param_groups"]):
        return saved
    state, param_groups, first = {}, [], 0
    for group, masters in zip(saved["param_groups"], groups, strict=True):
        keys = range(first, first := first + len(masters))
        param_groups.append({**group, "params": list(keys)})
        if flat := saved["state"].get(group["params"][0]):
            means, variances = (unflatten(flat[name].reshape(-1), masters) for name in ("exp_avg", "exp_avg_sq"))
            for key, mean, variance in zip(keys, means, variances, strict=True):
                state[key] = {"step": flat["step"], "exp_avg": mean, "exp_avg_sq": variance}
    return {"state": state, "param_groups": param_groups}
