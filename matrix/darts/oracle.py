"""Architecture gradients in float32 and plain PyTorch. Call these while no O1 casts are on."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from examples.darts.data import Batch, batches, halves
from examples.darts.network import Network, Space

LR, MOMENTUM, DECAY, RADIUS = 0.025, 0.9, 3e-4, 0.01


@dataclass(frozen=True)
class Reference:
    """A moment in a float32 search, and the architecture gradients there."""

    space: Space
    state: dict[str, Tensor]
    sgd_state: dict[str, Any]
    train: Batch
    validation: Batch
    gradients: dict[int, Tensor]  #: flat, by order
    correction: Tensor  #: the Hessian's part of the second-order gradient
    weight_gradient: Tensor  #: flat, of the training loss


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    before, torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32, False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def gradients_at(model: Network, weights: dict[str, Tensor], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
    """The flat gradient of the architecture, and the gradients of `weights`, which stand in for the model's."""
    leaves = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    loss = cross_entropy(torch.func.functional_call(model, leaves, batch[0]), batch[1])
    alpha, beta, *rest = torch.autograd.grad(loss, [model.alpha, model.beta, *leaves.values()])
    return torch.cat([alpha.flatten(), beta.flatten()]), dict(zip(leaves, rest, strict=True))


@without_tf32()
def reference(space: Space, device: str, *, size: int, batch: int, steps: int) -> Reference:
    """Trains the weights for `steps` batches of digit images, `size` pixels a side, then takes the gradients."""
    torch.manual_seed(0)
    model = Network(replace(space, registered=True)).to(device)
    sgd = torch.optim.SGD(model.weights(), LR, MOMENTUM, weight_decay=DECAY)
    first_half, second_half = halves(size, device)
    *earlier, train = islice(cycle(batches(first_half, batch, seed=0)), steps + 1)
    validation = batches(second_half, batch, seed=0)[0]
    for images, labels in earlier:
        model.zero_grad()
        cross_entropy(model(images), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.weights(), 5.0)
        sgd.step()

    weights = model.named_weights()
    slope = gradients_at(model, weights, train)[1]
    ahead = {
        name: w - LR * (MOMENTUM * sgd.state[w]["momentum_buffer"] + slope[name] + DECAY * w)
        for name, w in weights.items()
    }
    direct, direction = gradients_at(model, ahead, validation)
    reach = RADIUS / torch.stack([part.norm() for part in direction.values()]).norm()
    plus, minus = (
        gradients_at(model, {name: w + move * direction[name] for name, w in weights.items()}, train)[0]
        for move in (reach, -reach)
    )
    correction = -LR * (plus - minus) / (2 * reach)
    gradients = {1: gradients_at(model, weights, validation)[0], 2: direct + correction}
    flat_slope = torch.cat([gradient.flatten() for gradient in slope.values()])
    return Reference(space, model.state_dict(), sgd.state_dict(), train, validation, gradients, correction, flat_slope)
