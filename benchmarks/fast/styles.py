"""The two ways to write a mixed-precision loop, behind one interface, so that each workload is written once."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import shim as amp
from shim.fast import speed_up_all

from ..contenders import SCALE

Batch = tuple[Tensor, Tensor]


class TorchAmp:
    """With fused optimizers. If `compiled`, also with "reduce-overhead", and channels-last for images."""

    fused: bool | None = True
    fast = False

    def __init__(self, device: str, compiled: bool = False) -> None:
        self.device, self.compiled = device, compiled
        self.scaler = torch.amp.GradScaler(device, SCALE, growth_interval=10**9)

    def arrange(self, images: Tensor) -> Tensor:
        return images.contiguous(memory_format=torch.channels_last) if self.compiled else images

    def prepare(self, model: nn.Module, optimizers: list[Any]) -> Any:
        if self.compiled:
            return torch.compile(model.to(memory_format=torch.channels_last), mode="reduce-overhead")
        return model

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        with torch.autocast(self.device, torch.float16):
            return cross_entropy(model(batch[0]), batch[1])

    def backward(self, loss: Tensor, optimizer: Any) -> None:
        self.scaler.scale(loss).backward()

    def grad(self, loss: Tensor, inputs: list[Tensor], optimizer: Any) -> Sequence[Tensor]:
        return torch._foreach_div(torch.autograd.grad(self.scaler.scale(loss), inputs), SCALE)

    def step(self, optimizer: Any, max_norm: float | None) -> None:
        if max_norm:
            self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], max_norm)
        self.scaler.step(optimizer)
        self.scaler.update()

    def after_editing(self, optimizer: Any) -> None:
        pass

    def skipped(self, optimizer: Any) -> bool:
        return self.scaler.get_scale() < SCALE


class Apex:
    """With stock optimizers and the layout that the data come in. If `fast`, as under `shim run --fast`."""

    fused: bool | None = None

    def __init__(self, level: str, fast: bool) -> None:
        self.level, self.fast = level, fast

    def arrange(self, images: Tensor) -> Tensor:
        return images

    def prepare(self, model: nn.Module, optimizers: list[Any]) -> Any:
        amp.initialize(model, optimizers or None, opt_level=self.level, verbosity=0, max_loss_scale=SCALE)
        if self.fast:
            speed_up_all([model], optimizers)
        return model

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return cross_entropy(model(batch[0]), batch[1])

    def backward(self, loss: Tensor, optimizer: Any) -> None:
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()

    def grad(self, loss: Tensor, inputs: list[Tensor], optimizer: Any) -> Sequence[Tensor]:
        return amp.grad(loss, inputs, optimizer)

    def step(self, optimizer: Any, max_norm: float | None) -> None:
        if max_norm:
            nn.utils.clip_grad_norm_(amp.master_params(optimizer), max_norm)
        optimizer.step()

    def after_editing(self, optimizer: Any) -> None:
        amp.masters_to_weights(optimizer)

    def skipped(self, optimizer: Any) -> bool:
        return amp.status(optimizer).steps_skipped > 0


Style = TorchAmp | Apex
EAGER, PEER = "torch.amp", "torch.amp, compiled"
STYLES: dict[str, Callable[[str], Style]] = {
    EAGER: TorchAmp,
    PEER: lambda device: TorchAmp(device, compiled=True),
    "shim O1": lambda device: Apex("O1", fast=False),
    "shim O2": lambda device: Apex("O2", fast=False),
    "shim O1 --fast": lambda device: Apex("O1", fast=True),
    "shim O2 --fast": lambda device: Apex("O2", fast=True),
}
