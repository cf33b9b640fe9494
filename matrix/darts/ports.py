"""Second-order searches as they are usually written in float32, with only `initialize` and `scale_loss` added.

`clip_masters`, `assign_masters` and `finite_direction` apply the remedies that shim's warnings name.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import shim as amp
from examples.darts.data import Batch
from examples.darts.network import Network
from examples.darts.search import flatten

from .oracle import DECAY, LR, MOMENTUM, RADIUS, Reference
from .scenario import network

MAX_NORM = 0.1  #: below the weight gradient's norm, so that a clip which misses it shows


def loss_of(model: Network, batch: Batch) -> Tensor:
    return cross_entropy(model(batch[0]), batch[1])


@dataclass
class Port:
    start: Reference
    level: str
    clip_masters: bool = False
    assign_masters: bool = False
    finite_direction: bool = False
    form = "plain"

    def __post_init__(self) -> None:
        self.model = network(self.start, self.form)
        self.sgd = torch.optim.SGD(self.model.weights(), LR)
        self.sgd.load_state_dict(copy.deepcopy(self.start.sgd_state))
        self.adam = torch.optim.Adam(self.model.architecture(), lr=0.0)  # so the weight step starts as the oracle's
        # A scale that doesn't overflow, so that the first step counts.
        amp.initialize(self.model, [self.sgd, self.adam], opt_level=self.level, max_loss_scale=4096.0, verbosity=0)

    def architecture_gradients(self) -> list[Tensor]:
        raise NotImplementedError

    def step(self) -> dict[str, Tensor]:
        """One step of each optimizer. Returns the flat gradients that they were given."""
        given = {}

        def take(name: str, optimizer: torch.optim.Optimizer) -> None:
            given[name] = flatten(
                torch.zeros_like(p) if p.grad is None else p.grad for p in amp.master_params(optimizer)
            )
            optimizer.step()

        targets = amp.master_params(self.adam) if self.assign_masters else self.model.architecture()
        for target, gradient in zip(targets, self.architecture_gradients(), strict=True):
            target.grad = gradient.float() if self.assign_masters else gradient
        take("architecture", self.adam)

        self.sgd.zero_grad()
        with amp.scale_loss(loss_of(self.model, self.start.train), self.sgd) as scaled_loss:
            scaled_loss.backward()
        clipped = amp.master_params(self.sgd) if self.clip_masters else self.model.parameters()
        torch.nn.utils.clip_grad_norm_(clipped, MAX_NORM)
        take("weights", self.sgd)
        return given

    def weights_ahead(self) -> list[Tensor]:
        weights = self.model.weights()
        slopes = torch.autograd.grad(loss_of(self.model, self.start.train), weights)
        return [
            w.data - LR * (MOMENTUM * self.sgd.state[w]["momentum_buffer"] + slope + DECAY * w.data)
            for w, slope in zip(weights, slopes, strict=True)
        ]

    def slopes(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(loss_of(self.model, self.start.train), self.model.architecture())

    @staticmethod
    def corrected(
        direct: list[Tensor], plus: tuple[Tensor, ...], minus: tuple[Tensor, ...], reach: Tensor
    ) -> list[Tensor]:
        return [each - LR * (up - down) / (2 * reach) for each, up, down in zip(direct, plus, minus, strict=True)]


class NewModel(Port):
    """The shape of PC-DARTS: plain architecture tensors, and a new model for each step, which no optimizer owns."""

    def architecture_gradients(self) -> list[Tensor]:
        with self.start.train[0].device:
            unrolled = Network(self.model.space)
        values = self.weights_ahead() + self.model.architecture()
        for tensor, value in zip(unrolled.weights() + unrolled.architecture(), values, strict=True):
            tensor.data.copy_(value.data)
        unrolled = amp.initialize(unrolled, opt_level=self.level, verbosity=0)
        with amp.scale_loss(loss_of(unrolled, self.start.validation), self.adam) as scaled_loss:
            scaled_loss.backward()

        direction = [weight.grad for weight in unrolled.weights()]
        if self.finite_direction:
            direction = [step.nan_to_num(1, 1, 1) for step in direction]
        reach = RADIUS / flatten(direction).norm()

        def move(distance: float) -> None:
            for weight, step in zip(self.model.weights(), direction, strict=True):
                weight.data.add_(step, alpha=distance * reach)

        move(1)
        plus = self.slopes()
        move(-2)
        minus = self.slopes()
        move(1)
        return self.corrected([tensor.grad for tensor in unrolled.architecture()], plus, minus, reach)


class OneModel(Port):
    """The shape of MandyMo/DARTS: registered architecture weights, and one model whose weights are overwritten."""

    form = "registered"

    def architecture_gradients(self) -> list[Tensor]:
        weights = self.model.weights()
        centre = [weight.data.clone() for weight in weights]

        def load(values: list[Tensor]) -> None:
            for weight, value in zip(weights, values, strict=True):
                weight.data.copy_(value)

        load(self.weights_ahead())
        loss = loss_of(self.model, self.start.validation)
        *direction, alpha, beta = torch.autograd.grad(loss, weights + self.model.architecture())
        reach = RADIUS / flatten(direction).norm()
        sides = []
        for sign in (1, -1):
            load([value + sign * reach * step for value, step in zip(centre, direction, strict=True)])
            sides.append(self.slopes())
        load(centre)
        return self.corrected([alpha, beta], *sides, reach)
