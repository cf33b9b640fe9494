"""A small network, its data, and the description of a training run. Nothing here knows shim."""

from dataclasses import dataclass, fields

import torch
import torch.nn.functional as F
from torch import nn

FIRST_SCALE = 1024.0  # low enough that only planted faults overflow
OPTIONS = {"SGD": {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.1}, "AdamW": {"lr": 0.01, "eps": 0.01}}


class Net(nn.Module):
    """At O2 `norm` stays float32. With `branches`, `side` is used on request and `unused` never."""

    def __init__(self, seed, branches=False):
        super().__init__()
        torch.manual_seed(seed)
        self.trunk, self.head = nn.Linear(4, 8), nn.Linear(8, 3)
        self.norm = nn.BatchNorm1d(8).eval()  # in evaluation, samples are independent of their batch
        if branches:
            self.side, self.unused = nn.Linear(4, 8), nn.Linear(2, 2)

    def forward(self, x, side=False):
        hidden = self.trunk(x) + self.side(x) if side else self.trunk(x)
        return self.head(self.norm(hidden).tanh())


def batch(step, micro, rank):
    generator = torch.Generator().manual_seed(100 * step + 10 * micro + rank)
    return torch.randn(5, 4, generator=generator), torch.randn(5, 3, generator=generator)


def loss_of(output, target):
    return F.mse_loss(output.float(), target)


@dataclass(frozen=True)
class Scenario:
    """Each step accumulates `passes` micro-batches per rank.

    wrapper: apex (ours), apex_delayed, apex_sum, apex_fp32, torch or torch_views (gradient_as_bucket_view).
    quiet: how the all-reduce of all passes but the last is switched off. See `subject.Subject.accumulate`.
    side: who uses the side branch: "first_pass" on all ranks, or "one_rank" in all passes.
    overflow: in step 1, the last rank spoils its "loss", or a "gradient" after the all-reduce, in pass `overflow_at`.
    """

    level: str
    wrapper: str
    wrap_first: bool = False
    optimizer: str = "SGD"
    passes: int = 1
    quiet: str | None = None
    delay_unscale: bool = False
    zero_in_place: bool = False
    side: str | None = None
    overflow: str | None = None
    overflow_at: int = 0

    @property
    def axes(self):
        return {"level": self.level}

    def __str__(self):
        changed = [(f.name, value) for f in fields(self)[2:] if (value := getattr(self, f.name)) != f.default]
        return "-".join([self.level, self.wrapper, *(k if v is True else f"{k}={v}" for k, v in changed)])

    def uses_side(self, micro, rank):
        return (self.side == "first_pass" and micro == 0) or (self.side == "one_rank" and rank == 0)

    def overflows(self, step):
        return self.overflow is not None and step == 1


def snapshot(tensors):
    return [None if tensor is None else tensor.detach().to("cpu", copy=True) for tensor in tensors]
