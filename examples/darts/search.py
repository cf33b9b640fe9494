"""The training steps of a search, first and second order, at any opt level."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import shim as amp

from .data import Batch
from .network import Network

WEIGHTS, ARCHITECTURE = 0, 1  # loss ids: an overflow on one side leaves the other side's scale alone
SGD_OPTIONS = {"lr": 0.025, "momentum": 0.9, "weight_decay": 3e-4}
RADIUS = 0.01  # of the finite difference


def flatten(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


@torch.no_grad()
def assign(tensors: list[Tensor], flat: Tensor) -> None:
    for tensor, values in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
        tensor.copy_(values.view_as(tensor))


class Search:
    """SGD on a network's weights and Adam on its architecture. `options` go to `amp.initialize`."""

    def __init__(self, model: Network, level: str, **options: Any) -> None:
        self.options = {"opt_level": level, "num_losses": 2, "verbosity": 0, **options}
        # O3 has no masters, and torch's Adam on float16 parameters divides by moments that have underflowed to zero.
        adam = partial(amp.optimizers.FusedAdam, adam_w_mode=False) if level == "O3" else torch.optim.Adam
        optimizers = [
            torch.optim.SGD(model.weights(), **SGD_OPTIONS),
            adam(model.architecture(), lr=3e-3, betas=(0.5, 0.999), weight_decay=1e-3),
        ]
        self.model, (self.sgd, self.adam) = amp.initialize(model, optimizers, **self.options)
        self.forward: nn.Module = self.model  #: replace it to train through a wrapper such as DDP

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(model(batch[0]), batch[1])

    def zero_grad(self) -> None:
        """Both kinds of step need both cleared, since a backward pass reaches weights and architecture alike."""
        self.sgd.zero_grad()
        self.adam.zero_grad()

    def weight_step(self, images: Tensor, labels: Tensor) -> Tensor:
        self.zero_grad()
        loss = self.loss(self.forward, (images, labels))
        with amp.scale_loss(loss, self.sgd, loss_id=WEIGHTS) as scaled_loss:
            scaled_loss.backward()
        amp.clip_grad_norm_(self.sgd, 5.0)
        self.sgd.step()
        return loss.detach()

    def first_order_step(self, images: Tensor, labels: Tensor) -> Tensor:
        self.zero_grad()
        loss = self.loss(self.forward, (images, labels))
        with amp.scale_loss(loss, self.adam, loss_id=ARCHITECTURE) as scaled_loss:
            scaled_loss.backward()
        self.adam.step()
        return loss.detach()

    def second_order_step(self, train: Batch, validation: Batch) -> Tensor:
        """Descends the validation loss of the weights that one more SGD step on `train` would give."""
        self.zero_grad()
        unrolled = self.unroll(train)
        loss = self.loss(unrolled, validation)
        direct, direction = self.unrolled_gradients(unrolled, loss)
        gradient = direct - self.sgd.param_groups[0]["lr"] * self.hessian_product(direction, train)

        targets = list(amp.master_params(self.adam))
        for target in targets:
            target.grad = torch.empty_like(target)
        assign([target.grad for target in targets], gradient)
        self.adam.step()  # skipped if any of the passes above overflowed
        return loss.detach()

    def gradient(self, loss: Tensor, inputs: list[Tensor]) -> Tensor:
        return flatten(amp.grad(loss, inputs, self.adam, loss_id=ARCHITECTURE))

    def unroll(self, train: Batch) -> Network:
        """A throw-away model, one SGD step ahead."""
        group, weights = self.sgd.param_groups[0], self.model.weights()
        flat = flatten(amp.master_params(self.sgd))
        update = self.gradient(self.loss(self.model, train), weights) + group["weight_decay"] * flat
        if self.sgd.state:
            update += group["momentum"] * flatten(self.sgd.state[weight]["momentum_buffer"] for weight in weights)

        with flat.device:
            unrolled = Network(self.model.space)
        assign(unrolled.weights(), flat - group["lr"] * update)
        assign(unrolled.architecture(), flatten(amp.master_params(self.adam)))
        return amp.initialize(unrolled, **self.options)

    def unrolled_gradients(self, unrolled: Network, loss: Tensor) -> tuple[Tensor, Tensor]:
        """The gradients of the throw-away model's architecture and of its weights."""
        architecture = unrolled.architecture()
        flat = self.gradient(loss, architecture + unrolled.weights())
        size = sum(tensor.numel() for tensor in architecture)
        return flat[:size], flat[size:]

    def hessian_product(self, direction: Tensor, train: Batch) -> Tensor:
        """How the training loss's architecture gradient changes as the weights move along `direction`."""
        length = direction.norm()
        if not length.isfinite():  # an overflow: moving the weights there would ruin the batch-norm statistics
            return length
        reach = RADIUS / length.clamp(min=1e-12)
        masters = list(amp.master_params(self.sgd))  # the half weights are too coarse to hold so small a move
        centre = flatten(masters)
        sides = []
        try:
            for sign in (1, -1):
                assign(masters, centre + sign * reach * direction)
                amp.masters_to_weights(self.sgd)
                sides.append(self.gradient(self.loss(self.model, train), self.model.architecture()))
        finally:
            assign(masters, centre)  # by copy: stepping back would leave rounding errors in the weights
            amp.masters_to_weights(self.sgd)
        return (sides[0] - sides[1]) / (2 * reach)
