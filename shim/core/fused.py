"""The base of the optimizers whose step is a few kernel launches, and which can skip on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from shim import kernels
from shim.core import bulk, ledger, updates
from shim.core.device_count import DeviceCount
from shim.core.policy import HALVES, OptionError
from shim.core.roster import Part
from shim.core.updates import Step


class FusedOptimizer(Optimizer):
    """Subclasses implement `fused_update`. Their state is float32, whatever the parameters are."""

    def __init__(self, params: Any, defaults: dict[str, Any], set_grad_none: bool) -> None:
        self.set_grad_none = set_grad_none
        super().__init__(params, defaults)

    def fused_update(self, step: Step) -> None:
        raise NotImplementedError

    def _refuse(self, name: str, value: Any, remedy: str) -> None:
        raise OptionError(f"{type(self).__name__}: {name}={value!r} is not valid. {remedy}.")

    def _refuse_amsgrad(self, amsgrad: bool) -> None:
        if amsgrad:
            self._refuse("amsgrad", amsgrad, "The fused optimizers have no AMSGrad: use torch.optim.Adam for it")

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

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        params = [param for group in self.param_groups for param in group["params"]]
        to_none = self.set_grad_none if set_to_none is None else set_to_none
        (bulk.clear_grads if to_none else bulk.zero_grads)(params)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # GradScaler leaves these two here, for optimizers that have asked for them.
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        parts = [[Part(list({id(p): p for p in group["params"]}.values()), None)] for group in self.param_groups]
        skip = None if found_inf is None else (found_inf != 0).int()
        with torch.no_grad():
            self.fused_update(Step.over(parts, skip, None if scale is None else scale.float().reciprocal()))
        return loss

    def count_step(self, step: Step) -> dict[int, Tensor]:
        """Advance every `group["step"]`. Returns the counts as tensors, by the id of their group."""
        counts, on_device = {}, []
        for group in self.param_groups:
            if not group["params"]:
                continue
            device = group["params"][0].device
            if step.skip is None and ledger.free_to_read(device):
                group["step"] = int(group.get("step", 0)) + 1
                counts[id(group)] = updates.as_scalar(group["step"], device)
            else:
                count = group.get("step", 0)
                if not isinstance(count, DeviceCount) or count.tensor.device != device:
                    count = group["step"] = DeviceCount(updates.as_scalar(count, device))
                counts[id(group)] = count.tensor
                on_device.append(count.tensor)
        kernels.count(on_device, step.skip)
        return counts

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        updates.drop_unused_momentum(saved)
        for group in saved["param_groups"]:
            if "step" in group:
                group["step"] = int(group["step"])
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        updates.forget_state(self)
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for name, default in self.defaults.items():
                group.setdefault(name, default)
            for param, key in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(key, {}).items():
                    if name == "step" and "step" not in saved:  # torch.optim counts per parameter
                        group["step"] = max(group.get("step", 0), int(value))
                    elif param.dtype in HALVES and isinstance(value, Tensor) and value.is_floating_point():
                        self.state[param][name] = value.to(param.device, torch.float32)  # torch has rounded it

    def __getstate__(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self).items() if isinstance(value, bool | int | float | str)}
        return {**options, **super().__getstate__()}
