"""The base of the optimizers whose step is a few kernel launches, and which can skip on the device."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shim import kernels
from shim.core import tensor_lists
from shim.core.policy import HALVES, OptionError
from shim.core.replicas import shards
from shim.core.scaling import skips
from shim.core.update import rules
from shim.core.update.plan import KernelArgs, UpdatePlan
from shim.core.update.state import as_scalar, forget_state
from shim.core.update.step_count import DeviceStepCount
from shim.core.weights.table import Part
from shim.torch_private import grad_scaler as private
from shim.torch_private import versions
from shim.torch_private.autocast import untraced

#: Options in the saved groups of torch's optimizers that would change a step, and that ours don't have.
_TORCH_ONLY = ("amsgrad", "maximize", "lr_decay")


class FusedOptimizer(Optimizer):
    """Subclasses implement `fused_update`. Their state is float32, whatever the parameters are."""

    #: The step count is `group["step"]`, as in Apex. Otherwise each parameter's state has one, if any is needed.
    counts_by_group = True
    #: `group["lr"]` is a tensor on the GPU, so that a CUDA graph of the step follows a scheduler.
    capturable = False
    #: Half parameters are updated through a float32 copy in the state, without `amp.initialize`.
    master_weights = False

    def __init__(self, params: Any, defaults: dict[str, Any], set_grad_none: bool) -> None:
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)

    def fused_update(self, step: UpdatePlan) -> None:
        raise NotImplementedError

    def _refuse(self, name: str, value: Any, remedy: str) -> None:
        raise OptionError(f"{type(self).__name__}: {name}={value!r} is not valid. {remedy}.")

    def _refuse_amsgrad(self, amsgrad: bool) -> None:
        if amsgrad:
            self._refuse("amsgrad", amsgrad, "The fused optimizers have no AMSGrad: use torch.optim.Adam for it")

    def _new_flag(self) -> Tensor:
        """An overflow flag beside the parameters, for subclasses that call `amp_C` in a step of their own."""
        device = next((p.device for group in self.param_groups for p in group["params"]), None)
        return torch.zeros(1, dtype=torch.int32, device=device)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        options = {**self.defaults, **param_group} if isinstance(param_group, dict) else {}
        for name in ("lr", "momentum", "eps", "weight_decay"):
            if not isinstance(value := options.get(name, 0), Tensor) and (value is None or not value >= 0):
                self._refuse(name, value, "Pass a number that is not negative")
        betas = options.get("betas", (0, 0))
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            self._refuse("betas", betas, "Pass two numbers from 0 up to, but not including, 1")
        super().add_param_group(param_group)
        if odd := {p.dtype for p in param_group["params"] if p.requires_grad and not p.is_floating_point()}:
            self.param_groups.pop()
            self._refuse("the parameters' dtype", odd.pop(), "Use an optimizer from torch.optim for these")
        self._place_lr(param_group)

    def _place_lr(self, group: dict[str, Any]) -> None:
        if self.capturable and group["params"] and group["params"][0].is_cuda:
            group["lr"] = as_scalar(group["lr"], group["params"][0].device)

    @untraced
    def zero_grad(self, set_to_none: bool | None = None) -> None:
        params = [param for group in self.param_groups for param in group["params"]]
        to_none = self.set_grad_none if set_to_none is None else set_to_none
        (tensor_lists.clear_grads if to_none else tensor_lists.zero_grads)(params)

    def step(self, closure: Callable[[], Any] | None = None, **options: Any) -> Any:  # type: ignore[override]
        """Update every parameter that has a gradient.

        Args:
            closure: computes the gradients first, and returns the loss, which `step` returns in turn.
            **options: `grad_scaler`, a `torch.amp.GradScaler` whose scale is still on the gradients. It is not
                named in the signature because GradScaler warns about optimizers that name it.
        """
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            self._step_with(**options)
        return loss

    @untraced
    def _step_with(self, grad_scaler: torch.amp.GradScaler | None = None) -> None:
        scale, found_inf = private.handed_over(self, grad_scaler)
        parts = [[Part(_distinct(group["params"]), None)] for group in self.param_groups]
        skip = None if found_inf is None else (found_inf != 0).int()
        factor = None if scale is None else scale.float().reciprocal()
        step = UpdatePlan.over(parts, skip, factor)
        self.fused_update(step)
        if factor is not None:  # GradScaler leaves the gradients unscaled after any other optimizer's step too
            kernels.multiply(_distinct(g for group in step.batches for batch in group for g in batch.grads), factor)

    def count_step(self, step: UpdatePlan) -> dict[int, Tensor]:
        """Advance every `group["step"]`. Returns the counts as tensors, by the id of their group."""
        counts, on_device = {}, []
        for group in self.param_groups:
            if not group["params"]:
                continue
            device = group["params"][0].device
            if step.skip is None and skips.host_can_read(device):
                group["step"] = int(group.get("step", 0)) + 1
                counts[id(group)] = as_scalar(group["step"], device)
            else:
                count = group["step"] = DeviceStepCount.on(device, group.get("step", 0))
                counts[id(group)] = count.tensor
                on_device.append(count.tensor)
        kernels.count(on_device, step.skip)
        return counts

    def _weights_and_copies(self, batch: KernelArgs) -> tuple[list[Tensor], list[Tensor] | None]:
        """The tensors that a kernel updates, and those that get its rounded result."""
        if self.master_weights and batch.half_weights is None:
            return shards.local(list(map(self._own_master, batch.params))), batch.weights
        return batch.weights, batch.half_weights

    def _own_master(self, param: Tensor) -> Tensor:
        if param.dtype not in HALVES:
            return param
        state = self.state[param]
        if "master" not in state:
            state["master"] = param.detach().float()
        return state["master"]

    def state_dict(self) -> dict[str, Any]:
        """Has each step count where Apex looks for it, in the group, and where torch does, in every state."""
        saved = super().state_dict()
        rules.drop_unused_momentum(saved)
        rules.export_step_counts(saved)
        for group in saved["param_groups"]:
            if self.capturable:
                group.update({name: float(group[name]) for name in ("lr", "initial_lr") if name in group})
            if "step" in group and self.counts_by_group:
                group["step"] = int(group["step"])
                for key in saved["state"].keys() & group["params"]:
                    saved["state"][key] = {**saved["state"][key], "step": group["step"]}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes its own state, Apex's, and that of torch's matching optimizer."""
        if lacking := sorted({name for group in state_dict["param_groups"] for name in self._unmatched(group)}):
            warnings.warn(
                f"This state was saved with a setting of {', '.join(lacking)} that this {type(self).__name__} does not "
                "share, so training goes on by another rule. To keep the rule, use the optimizer that saved it.",
                stacklevel=2,
            )
        defaults = dict(self.defaults)  # to which torch is about to add an option of its own
        with versions.casting_loaded_state():
            super().load_state_dict(state_dict)
        forget_state(self)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name, default in defaults.items():
                group.setdefault(name, default)
            self._place_lr(group)
            for param, key in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    if name == "step" and self.counts_by_group:
                        # Either may be stale: each optimizer carries the other's count along without advancing it.
                        group["step"] = max(int(group.get("step", 0)), int(self.state[param].pop(name)))
                    elif param.dtype in HALVES and isinstance(value, Tensor) and value.is_floating_point():
                        self.state[param][name] = value.to(param.device, torch.float32)  # torch has rounded it

    def _unmatched(self, saved_group: dict[str, Any]) -> list[str]:
        """The options of torch's in a saved group that this optimizer would not follow."""
        return [name for name in _TORCH_ONLY if saved_group.get(name)]

    def __getstate__(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if isinstance(value, bool | int | float | str)}
        return {**options, **super().__getstate__()}


def _distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(tensor): tensor for tensor in tensors}.values())
