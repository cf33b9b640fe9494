"""What is trained: each model with its optimizer and batch, at full size or tiny for a smoke test."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from examples.darts.network import Network, Space

from . import models

TITLES = {
    "resnet": "ResNet-50",
    "cifar": "CIFAR ResNet-18",
    "bert": "BERT-base",
    "gpt2": "GPT-2 medium",
    "darts": "DARTS",
    "tensors": "DARTS, 10x the tensors",
    "elements": "ResNet-50, 10x the elements",
}
WHOLE_MODELS = ("resnet", "bert", "darts")
MAX_NORM = 1.0


@dataclass(frozen=True)
class Workload:
    name: str
    device: str
    model: Callable[[], nn.Module]  #: builds on the default device
    batch: tuple[Tensor, ...]  #: inputs and labels; nothing for a stand-in, whose output is its loss

    @property
    def uses_adam(self) -> bool:
        return self.name in ("bert", "gpt2")

    def build(self) -> tuple[nn.Module, list[nn.Parameter]]:
        torch.manual_seed(0)
        with torch.device(self.device):
            model = self.model()
        return model, model.in_order if isinstance(model, models.StandIn) else list(model.parameters())


def loss_of(model: nn.Module, batch: tuple[Tensor, ...]) -> Tensor:
    return nn.functional.cross_entropy(model(batch[0]), batch[1]) if batch else model()


def constructor(name: str, tiny: bool) -> Callable[[], nn.Module]:
    if name == "resnet":
        return partial(models.resnet, (1, 1), 2) if tiny else models.resnet
    if name == "cifar":
        return partial(models.resnet, *(((1, 1), 2) if tiny else ((2, 2, 2, 2), 64)), bottleneck=False)
    if name == "bert":
        return partial(models.Bert, 1, 64, 100) if tiny else models.Bert
    size = {"channels": 2, "cells": 2, "nodes": 1, "operations": ("dilated_3",)} if tiny else {}
    return partial(Network, Space(**size, partial=1, registered=True, colours=3))


def shapes(name: str, tiny: bool) -> models.Shapes:
    if name == "gpt2":
        return models.gpt2_shapes(1, 8, 100) if tiny else models.gpt2_shapes()
    if name == "tensors":
        return shapes("darts", tiny) * 10
    if name == "elements":
        return [((10 * shape[0], *shape[1:]), in_norm) for shape, in_norm in shapes("resnet", tiny)]
    return models.shapes_of(constructor(name, tiny)())


def stand_in(name: str, device: str, tiny: bool) -> Workload:
    """The model's parameters alone. Their gradients have ten times the norm that clipping allows."""
    with torch.device(device):
        layout = shapes(name, tiny)
        spread = 10 * MAX_NORM / math.sqrt(sum(math.prod(shape) for shape, _ in layout))
        gradients = [torch.empty(shape).normal_(std=spread) for shape, _ in layout]
    return Workload(name, device, partial(models.StandIn, layout, gradients), ())


def whole(name: str, device: str, tiny: bool) -> Workload:
    """The real model and one batch of random data."""
    torch.manual_seed(0)
    sizes = {"resnet": (128, 224), "cifar": (128, 32), "bert": (32, 128), "darts": (64, 32)}
    count, size = (4, 16) if tiny else sizes[name]
    with torch.device(device):
        if name == "bert":
            inputs = torch.randint(100 if tiny else 30522, (count, size))
        else:
            layout = torch.channels_last if name != "darts" else torch.contiguous_format
            inputs = torch.randn(count, 3, size, size).contiguous(memory_format=layout)
        labels = torch.randint({"resnet": 1000, "bert": 2}.get(name, 10), (count,))
    return Workload(name, device, constructor(name, tiny), (inputs, labels))
