"""The vocabulary of a training program: a `Setup`, then calls that the oracle and the subject both answer."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

LEVELS = ("O0", "O1", "O2", "O3", "O4", "O5")
WIDTH = 5
ROWS = 11

#: A large `eps` makes Adam's step depend on the size of the gradient, and keeps it finite in float16.
SGD = {"momentum": 0.5, "weight_decay": 2.0**-4}
ADAM = {"betas": (0.5, 0.75), "eps": 0.25, "weight_decay": 2.0**-4}
OPTIMIZERS = {
    "FusedSGD": SGD,
    "FusedSGD_unmaterialized": {**SGD, "materialize_master_grads": False},
    "FusedAdam": ADAM,
    "SGD": SGD,
    "AdamW": ADAM,
}


@dataclass(frozen=True)
class Setup:
    """Everything up to the end of `initialize`."""

    level: str
    optimizer: str  #: a key of OPTIMIZERS
    models: int
    owners: tuple[tuple[int, ...], ...]  #: for each optimizer, its models, one parameter group each
    scalers: int = 1
    loss_scale: float | str | None = None  #: overrides the level's
    first_scales: tuple[float, ...] = ()  #: written into the scalers after `initialize`
    window: int = 2000  #: clean passes before a dynamic scale doubles
    by_hand: bool = False  #: the script makes `Toy.weight` half itself, and passes `cast_model_type=False`
    container: str = "list"  #: how models and optimizers are handed to `initialize`: "list" or "dict"
    device: str = "cpu"

    @property
    def half(self) -> torch.dtype:
        return torch.bfloat16 if self.level in ("O4", "O5") else torch.float16


class Loss(NamedTuple):
    """The sum of some models' outputs, and the optimizers that `scale_loss` is told of."""

    models: tuple[int, ...]
    optimizers: tuple[int, ...]


class Poison(NamedTuple):
    """A value written over one element of a gradient, inside `scale_loss`."""

    model: int
    name: str  #: one of Toy.NAMES
    value: float


class Toy(nn.Module):
    """Linear in its weights, so that gradients are exact in every dtype and the same on every device."""

    NAMES = ("weight", "norm.weight")  #: O2 makes the first half and keeps the second float32

    def __init__(self, index: int) -> None:
        super().__init__()
        weight, gain = weights(index)
        self.weight = nn.Parameter(weight)
        self.norm = nn.BatchNorm1d(WIDTH, track_running_stats=False)
        self.norm.weight, self.norm.bias = nn.Parameter(gain), None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return output(x, self.weight, self.norm.weight)


def output(x: torch.Tensor, weight: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return (functional.linear(x.to(weight.dtype), weight).float().sum() + (x.float() * gain.float()).sum()) / 4


def weights(seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Values for Toy.NAMES that half precision can't hold, so that a needless rounding shows."""
    ramp = torch.arange(WIDTH) / 7 + (seed + 1) / 3 + 0.01
    return ramp[None].clone(), 2 - ramp


def group_options(model: int) -> dict[str, float]:
    return {"lr": (0.25, 0.5, 0.375)[model % 3]}


def batch(row: int, model: int, device: str) -> torch.Tensor:
    """A model's input. An element of 4 or more overflows float16 at the first dynamic scale, but not at half of it."""
    return _inputs(device)[(row + 4 * model) % ROWS]


@functools.cache
def _inputs(device: str) -> torch.Tensor:
    values = (1.0, -2.5, 3.0, 1.5, -1.0, 2.0, 3.5, -1.5, 2.5, -3.0, 4.5, 0.5, -2.0)
    return torch.tensor(values).repeat(ROWS)[: ROWS * WIDTH].view(ROWS, 1, WIDTH).to(device)
