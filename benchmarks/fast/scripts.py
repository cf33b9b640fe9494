"""Training scripts on public models, with random data. Each is built on the default device."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from examples.darts.network import Network, Space
from shim.optimizers.transformers_adamw import AdamW

from .looping_adamw import LoopingAdamW
from .styles import Batch, Style

SGD_OPTIONS: dict[str, Any] = {"lr": 1e-3, "momentum": 0.9, "weight_decay": 1e-4}


class Script:
    """One model, one optimizer, and batches that it goes through in turn."""

    warmup = 10  #: steps before the first sample
    stride = 10  #: steps in a sample

    def __init__(self, style: Style, model: nn.Module, optimizer: Any, batches: list[Batch], *others: Any) -> None:
        self.style, self.optimizer, self.batches = style, optimizer, itertools.cycle(batches)
        self.model = style.prepare(model, [optimizer, *others])
        self.device = batches[0][0].device.type
        self.max_norm: float | None = 1.0

    def step(self) -> Tensor:
        return self.descend(self.optimizer, self.max_norm)

    def descend(self, optimizer: Any, max_norm: float | None) -> Tensor:
        optimizer.zero_grad()
        loss = self.style.loss(self.model, next(self.batches))
        self.style.backward(loss, optimizer)
        self.style.step(optimizer, max_norm)
        return loss.detach()


def images(style: Style, count: int, size: int, classes: int) -> list[Batch]:
    return [(style.arrange(torch.randn(count, 3, size, size)), torch.randint(classes, (count,)))]


def resnet(name: str, size: int, classes: int, style: Style, tiny: bool) -> Script:
    import torchvision

    model = torchvision.models.get_model(name, num_classes=classes)
    optimizer = torch.optim.SGD(model.parameters(), **SGD_OPTIONS, fused=style.fused)
    return Script(style, model, optimizer, images(style, *((4, 32) if tiny else (128, size)), classes))


class Logits(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, tokens: Tensor) -> Tensor:
        return self.inner(tokens, return_dict=False)[0].flatten(0, -2)


def bert_model(tiny: bool) -> nn.Module:
    """Its attention is written out, as in the scripts of Apex's time."""
    import transformers

    config = transformers.BertConfig(attn_implementation="eager", num_hidden_layers=1 if tiny else 12)
    return Logits(transformers.BertForSequenceClassification(config))


def bert(style: Style, tiny: bool) -> Script:
    model, (count, length) = bert_model(tiny), (2, 8) if tiny else (32, 128)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=style.fused)
    return Script(style, model, optimizer, [(torch.randint(30000, (count, length)), torch.randint(2, (count,)))])


def padded_bert(style: Style, tiny: bool) -> Script:
    """Sixty batches, each as long as its longest sentence, under the optimizer that transformers had."""
    model, count = bert_model(tiny), 2 if tiny else 32
    sentences = torch.empty(60, count, device="cpu").log_normal_(1.0 if tiny else 3.5, 0.5)
    lengths = sentences.amax(1).clamp(2, 128).int().tolist()
    batches = [(torch.randint(30000, (count, length)), torch.randint(2, (count,))) for length in lengths]
    optimizer = (AdamW if style.fast else LoopingAdamW)(model.parameters(), lr=1e-5, weight_decay=0.01)
    script = Script(style, model, optimizer, batches)
    script.warmup, script.stride = 3 * len(batches), len(batches) // 5
    return script


def gpt2(style: Style, tiny: bool) -> Script:
    import transformers

    config = transformers.GPT2Config(attn_implementation="eager", use_cache=False, n_layer=1 if tiny else 12)
    model, shape = Logits(transformers.GPT2LMHeadModel(config)), (2, 8) if tiny else (8, 512)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=style.fused)
    return Script(style, model, optimizer, [(torch.randint(50000, shape), torch.randint(50000, shape).flatten())])


class Search(Script):
    """DARTS of the first order: a step for the architecture, then one for the weights."""

    warmup, stride = 5, 1

    def __init__(self, style: Style, tiny: bool) -> None:
        size: dict[str, Any] = {"channels": 2, "cells": 2, "nodes": 1, "operations": ("dilated_3",)} if tiny else {}
        model = Network(Space(**size, partial=1, registered=True, colours=3))
        self.adam = torch.optim.Adam(model.architecture(), 3e-4, fused=style.fused)
        sgd = torch.optim.SGD(model.weights(), **SGD_OPTIONS, fused=style.fused)
        super().__init__(style, model, sgd, images(style, 4 if tiny else 64, 32, 10), self.adam)

    def step(self) -> Tensor:
        self.step_architecture()
        return super().step()

    def step_architecture(self) -> None:
        self.descend(self.adam, None)


class UnrolledSearch(Search):
    """Of the second order. As in the authors' code, each batch builds a new model that is one step ahead."""

    def gradients(self, model: Network, inputs: list[Tensor]) -> list[Tensor]:
        return list(self.style.grad(self.style.loss(model, next(self.batches)), inputs, self.adam))

    def step_architecture(self) -> None:
        model, group = self.model, self.optimizer.param_groups[0]
        weights, architecture = group["params"], self.adam.param_groups[0]["params"]
        self.adam.zero_grad()
        ahead = torch._foreach_add(weights, self.gradients(model, model.weights()), alpha=-group["lr"])
        with weights[0].device:
            unrolled = Network(model.space)
        with torch.no_grad():
            torch._foreach_copy_(unrolled.architecture() + unrolled.weights(), [*architecture, *ahead])
        unrolled = self.style.prepare(unrolled, [])
        grads = self.gradients(unrolled, unrolled.architecture() + unrolled.weights())
        direct, direction = grads[: len(architecture)], grads[len(architecture) :]

        reach = 0.01 / torch.stack(torch._foreach_norm(direction)).norm().item()
        sides: list[list[Tensor]] = []
        for move in (reach, -2 * reach, reach):
            with torch.no_grad():
                torch._foreach_add_(weights, direction, alpha=move)
            self.style.after_editing(self.optimizer)
            if len(sides) < 2:
                sides.append(self.gradients(model, model.architecture()))
        for target, grad, plus, minus in zip(architecture, direct, *sides, strict=True):
            target.grad = grad - group["lr"] * (plus - minus) / (2 * reach)
        self.adam.step()


SCRIPTS: dict[str, tuple[str, Callable[[Style, bool], Script]]] = {
    "resnet": ("ResNet-50", partial(resnet, "resnet50", 224, 1000)),
    "cifar": ("CIFAR ResNet-18", partial(resnet, "resnet18", 32, 10)),
    "bert": ("BERT-base", bert),
    "gpt2": ("GPT-2", gpt2),
    "padded": ("BERT-base, padded batches", padded_bert),
    "darts": ("DARTS, first order", Search),
    "unrolled": ("DARTS, second order", UnrolledSearch),
}
