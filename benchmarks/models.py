"""Compact networks with the layers and tensor shapes of the published ones, and a stand-in that has only the shapes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Shapes = list[tuple[tuple[int, ...], bool]]  #: for each parameter, its shape and whether a batch norm owns it


def conv_norm(inputs: int, outputs: int, size: int, stride: int = 1, relu: bool = False) -> nn.Sequential:
    layers = [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers, *([nn.ReLU(inplace=True)] if relu else []))


class Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        if bottleneck:
            self.body = conv_norm(inputs, width, 1, relu=True) + conv_norm(width, width, 3, stride, relu=True)
        else:
            self.body = conv_norm(inputs, width, 3, stride, relu=True)
        self.body += conv_norm(width, self.outputs, 1 if bottleneck else 3)
        self.shortcut = nn.Identity() if inputs == self.outputs else conv_norm(inputs, self.outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


def resnet(blocks: tuple[int, ...] = (3, 4, 6, 3), width: int = 64, bottleneck: bool = True) -> nn.Module:
    layers, inputs = [conv_norm(3, width, 7, 2, relu=True), nn.MaxPool2d(3, 2, 1)], width
    for stage, count in enumerate(blocks):
        for block in range(count):
            layers.append(Residual(inputs, width << stage, 2 if stage and not block else 1, bottleneck))
            inputs = layers[-1].outputs
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))
    return model.to(memory_format=torch.channels_last)


class EncoderLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in ("query", "key", "value"))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(0.1))
        self.attention_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))
        self.mlp_norm = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        heads = [projection(x).unflatten(2, (-1, 64)).transpose(1, 2) for projection in self.projections]
        attended = F.scaled_dot_product_attention(*heads, dropout_p=0.1).transpose(1, 2).flatten(2)
        x = self.attention_norm(x + self.merge(attended))
        return self.mlp_norm(x + self.mlp(x))


class Bert(nn.Module):
    """BERT with a two-way sentence classifier."""

    def __init__(self, layers: int = 12, width: int = 768, vocabulary: int = 30522) -> None:
        super().__init__()
        self.words, self.positions, self.segments = (nn.Embedding(rows, width) for rows in (vocabulary, 512, 2))
        self.encoder = nn.Sequential(
            nn.LayerNorm(width), nn.Dropout(0.1), *(EncoderLayer(width) for _ in range(layers))
        )
        self.head = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, 2))

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        x = self.words(tokens) + self.segments(torch.zeros_like(tokens)) + self.positions(positions)
        return self.head(self.encoder(x)[:, 0])


def gpt2_shapes(layers: int = 24, width: int = 1024, vocabulary: int = 50257) -> Shapes:
    def linear(inputs: int, outputs: int) -> list[tuple[int, ...]]:
        return [(inputs * width, outputs * width), (outputs * width,)]

    norm = [(width,), (width,)]
    block = norm + linear(1, 3) + linear(1, 1) + norm + linear(1, 4) + linear(4, 1)
    return [(shape, False) for shape in [(vocabulary, width), (1024, width), *block * layers, *norm]]


def shapes_of(model: nn.Module) -> Shapes:
    return [
        (tuple(parameter.shape), isinstance(module, nn.BatchNorm2d))
        for module in model.modules()
        for parameter in module.parameters(recurse=False)
    ]


class GivenGradients(torch.autograd.Function):
    """A loss whose backward hands each parameter a newly allocated, scaled gradient, as a real network's does."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.pairs = list(zip(gradients, parameters, strict=True))
        return gradients[0].new_ones(())

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(torch.mul(gradient, scale, out=torch.empty_like(like)) for gradient, like in ctx.pairs)


class StandIn(nn.Module):
    """A model's parameters with no computation. Those of batch norms stay in one, so that O2 leaves them float32."""

    def __init__(self, shapes: Shapes, gradients: list[Tensor]) -> None:
        super().__init__()
        self.gradients = gradients
        self.norm = nn.BatchNorm2d(1, track_running_stats=False)  # its own two parameters go unused
        self.in_order = [nn.Parameter(torch.empty(shape).normal_(std=0.02)) for shape, _ in shapes]
        for index, (parameter, (_, in_norm)) in enumerate(zip(self.in_order, shapes, strict=True)):
            (self.norm if in_norm else self).register_parameter(f"p{index}", parameter)

    def forward(self) -> Tensor:
        return GivenGradients.apply(self.gradients, *self.in_order)
