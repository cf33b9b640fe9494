"""Master weights and loss scaling around an optimizer, for a model that the script has made half itself."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shim import kernels
from shim.fp16_utils.fp16util import make_room_for_grads

SMALLEST_SCALE = 2.0**-24


@dataclass(frozen=True)
class _Schedule:
    """The keys of `dynamic_loss_args`."""

    init_scale: float = 2.0**16
    scale_factor: float = 2.0
    scale_window: int = 2000
    min_loss_scale: float | None = None
    max_loss_scale: float = 2.0**24


class FP16_Optimizer:
    """Use `backward(loss)` in place of `loss.backward()`, and `clip_master_grads` to clip.

    Attributes:
        optimizer: the wrapped optimizer, whose groups now hold float32 masters in place of half parameters.
        overflow: a dynamic scale found non-finite gradients, so `step` will do nothing.
    """

    def __init__(
        self,
        init_optimizer: Any,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        known = list(asdict(_Schedule()))
        if unknown := [key for key in dynamic_loss_args or () if key not in known]:
            raise ValueError(f"dynamic_loss_args has the unknown keys {unknown}. The choices are {known}.")
        self._schedule = replace(_Schedule(), **(dynamic_loss_args or {}))
        first_scale = min(self._schedule.init_scale, self._schedule.max_loss_scale)
        self.loss_scale = first_scale if dynamic_loss_scale else static_loss_scale
        self.optimizer, self.dynamic_loss_scale, self.verbose = init_optimizer, dynamic_loss_scale, verbose
        self.overflow = False
        self._clean_passes = 0
        self._half_grads_scale: float | None = None  # what the model's gradients are multiplied by; None when zeroed
        self._float_grads_scale: float | None = None
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        for group in self.param_groups:
            self._adopt(group["params"])

    def _adopt(self, parameters: list[Tensor]) -> None:
        weights: list[Tensor] = []
        masters: list[Tensor] = []
        others = []
        for index, parameter in enumerate(parameters):
            if parameter.dtype not in (torch.float16, torch.bfloat16):
                others.append(parameter)
                continue
            parameters[index] = master = nn.Parameter(parameter.detach().float(), parameter.requires_grad)
            weights.append(parameter)
            masters.append(master)
            if parameter in self.state:
                self.state[master] = {
                    key: value.float() if isinstance(value, Tensor) and value.dtype == parameter.dtype else value
                    for key, value in self.state.pop(parameter).items()
                }
        self.fp16_groups.append(weights)
        self.fp32_from_fp16_groups.append(masters)
        self.fp32_from_fp32_groups.append(others)

    @property
    def loss_scale(self) -> float:
        return self._loss_scale

    @loss_scale.setter
    def loss_scale(self, value: float) -> None:
        if not 0 < float(value) < math.inf:
            raise ValueError(f"The loss scale must be a positive, finite number, not {value!r}.")
        self._loss_scale = float(value)

    @property
    def state(self) -> dict[Tensor, Any]:
        return self.optimizer.state

    @state.setter
    def state(self, value: dict[Tensor, Any]) -> None:
        self.optimizer.state = value

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, value: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = value

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return list(zip(_joined(self.fp16_groups), _joined(self.fp32_from_fp16_groups), strict=True))

    def _follow_freezing(self) -> None:
        """A frozen weight is the script's to edit, so its master starts afresh when it is unfrozen."""
        for weight, master in self._pairs():
            if weight.requires_grad and not master.requires_grad:
                master.detach().copy_(torch.where(master.to(weight.dtype) == weight, master, weight.detach()))
            master.requires_grad_(weight.requires_grad)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optimizer.add_param_group(param_group)
        self._adopt(self.param_groups[-1]["params"])

    def zero_grad(self, set_grads_to_None: bool = False, set_to_none: bool = False) -> None:
        parameters = _joined([*self.fp16_groups, *self.fp32_from_fp16_groups, *self.fp32_from_fp32_groups])
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad = None if set_grads_to_None or set_to_none else parameter.grad.detach().zero_()
        self._half_grads_scale = self._float_grads_scale = None

    def backward(self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False) -> None:
        """Add the gradients of `loss` to the earlier ones. Masters get them now, or at `update_master_grads`."""
        scale = self.loss_scale
        for groups, held in (
            (self.fp16_groups, self._half_grads_scale),
            (self.fp32_from_fp32_groups, self._float_grads_scale),
        ):
            if held not in (None, scale):
                kernels.axpby(grads := _grads(groups), None, grads, scale / held, 0.0)
        self._half_grads_scale = self._float_grads_scale = scale
        (loss.float() * scale).backward(retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Unscale the gradients, check them and move a dynamic scale."""
        self._follow_freezing()
        sources, targets = make_room_for_grads(_joined(self.fp16_groups), _joined(self.fp32_from_fp16_groups))
        others = _grads(self.fp32_from_fp32_groups)
        flag = torch.zeros(1, dtype=torch.int32, device=self.param_groups[0]["params"][0].device)
        kernels.axpby(sources, None, targets, 1 / (self._half_grads_scale or self.loss_scale), 0.0, flag)
        kernels.axpby(others, None, others, 1 / (self._float_grads_scale or self.loss_scale), 0.0, flag)
        self._float_grads_scale = 1.0
        self.overflow = self.dynamic_loss_scale and bool(flag)
        if self.dynamic_loss_scale:
            self._move_scale()

    def _move_scale(self) -> None:
        schedule = self._schedule
        self._clean_passes = 0 if self.overflow else self._clean_passes + 1
        if self.overflow:
            self.loss_scale = max(self.loss_scale / schedule.scale_factor, schedule.min_loss_scale or SMALLEST_SCALE)
        elif self._clean_passes >= schedule.scale_window:
            self.loss_scale = min(self.loss_scale * schedule.scale_factor, schedule.max_loss_scale)
            self._clean_passes = 0

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip as `torch.nn.utils.clip_grad_norm_` does and return the norm, or -1 after an overflow."""
        if self.overflow:
            return -1
        return nn.utils.clip_grad_norm_(_joined([group["params"] for group in self.param_groups]), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The unscaled gradients, group by group, or None after an overflow."""
        return None if self.overflow else [[p.grad for p in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step, unless the gradients overflowed. A closure must call `zero_grad` and `backward`."""
        if closure is not None:
            result = self.optimizer.step(lambda: self._evaluate(closure))
        elif self.overflow:
            if self.verbose:
                print(f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}")
            return None
        else:
            result = self.optimizer.step()
        self._masters_to_weights()
        return result

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """The optimizer may be halfway through its step and can't skip, so an overflow is retried at a lower scale."""
        self._masters_to_weights()
        while True:
            scale, loss = self.loss_scale, closure()
            if not self.overflow:
                return loss
            if self.loss_scale >= scale:
                raise FloatingPointError(
                    f"The closure's gradients are not finite even at the lowest loss scale, {scale}. "
                    "Check that its loss is finite and that it calls zero_grad."
                )

    def _masters_to_weights(self) -> None:
        self._follow_freezing()
        trained = [
            (weight, master) for weight, master in self._pairs() if weight.requires_grad or master.grad is not None
        ]
        kernels.copy([master for _, master in trained], [weight for weight, _ in trained])

    def state_dict(self) -> dict[str, Any]:
        return {
            "loss_scaler": {"loss_scale": self.loss_scale, "unskipped": self._clean_passes},
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": [[master.detach() for master in group] for group in self.fp32_from_fp16_groups],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore the scale, the optimizer and the masters. Load the model's own state as well."""
        if missing := [key for key in self.state_dict() if key not in state_dict]:
            raise ValueError(f"This is not the state of an FP16_Optimizer: it lacks {missing}.")
        saved, masters = _joined(state_dict["fp32_from_fp16"]), _joined(self.fp32_from_fp16_groups)
        if [tensor.shape for tensor in saved] != [master.shape for master in masters]:
            raise ValueError("The saved masters don't have the shapes of this optimizer's half parameters.")
        scale, clean_passes = state_dict["loss_scaler"]["loss_scale"], state_dict["loss_scaler"]["unskipped"]
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        self.loss_scale, self._clean_passes = scale, clean_passes
        self.dynamic_loss_scale, self.overflow = state_dict["dynamic_loss_scale"], state_dict["overflow"]
        for master, tensor in zip(masters, saved, strict=True):
            master.detach().copy_(tensor)


def _joined(groups: list[list[Tensor]]) -> list[Tensor]:
    return [tensor for group in groups for tensor in group]


def _grads(groups: list[list[Tensor]]) -> list[Tensor]:
    return [tensor.grad for tensor in _joined(groups) if tensor.grad is not None]
