"""A search network: every edge of every cell is a softmax-weighted mix of candidate operations.

The method is DARTS (Liu, Simonyan and Yang, 2019) with the partial channels and edge weights of PC-DARTS (Xu et al.,
2020). Nothing in this file knows about mixed precision.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn


def norm(channels: int) -> nn.Module:
    """No affine parameters, which could undo an operation's weight, and no statistics of a mix that keeps changing."""
    return nn.BatchNorm2d(channels, affine=False, track_running_stats=False)


def project(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.ReLU(), nn.Conv2d(inputs, outputs, 1, bias=False), norm(outputs))


def separable(channels: int, size: int, stride: int, dilation: int = 1) -> nn.Sequential:
    depthwise = nn.Conv2d(channels, channels, size, stride, dilation * (size // 2), dilation, channels, bias=False)
    return nn.Sequential(nn.ReLU(), depthwise, nn.Conv2d(channels, channels, 1, bias=False), norm(channels))


class Halve(nn.Module):
    """Halves the resolution with two strided projections, one pixel apart."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.even = nn.Conv2d(inputs, outputs // 2, 1, stride=2, bias=False)
        self.odd = nn.Conv2d(inputs, outputs - outputs // 2, 1, stride=2, bias=False)
        self.norm = norm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = x.relu()
        return self.norm(torch.cat([self.even(x), self.odd(x[..., 1:, 1:])], 1))


#: Builders from (channels, stride). "No connection" is one more candidate: it has the last weight and no module.
OPERATIONS: dict[str, Callable[[int, int], nn.Module]] = {
    "skip": lambda c, s: nn.Identity() if s == 1 else Halve(c, c),
    "max_pool_3": lambda c, s: nn.Sequential(nn.MaxPool2d(3, s, 1), norm(c)),
    "avg_pool_3": lambda c, s: nn.Sequential(nn.AvgPool2d(3, s, 1, count_include_pad=False), norm(c)),
    "separable_3": lambda c, s: separable(c, 3, s) + separable(c, 3, 1),
    "separable_5": lambda c, s: separable(c, 5, s) + separable(c, 5, 1),
    "dilated_3": lambda c, s: separable(c, 3, s, dilation=2),
    "dilated_5": lambda c, s: separable(c, 5, s, dilation=2),
}


@dataclass(frozen=True)
class Space:
    """The size and form of a search network. The defaults are PC-DARTS's."""

    channels: int = 16
    cells: int = 8
    nodes: int = 4  #: inner nodes of a cell
    partial: int = 4  #: one channel in this many goes through the operations; 1 is plain DARTS
    operations: tuple[str, ...] = tuple(OPERATIONS)
    registered: bool = False  #: whether the architecture weights are parameters of the module, or plain tensors
    colours: int = 1
    classes: int = 10

    def __post_init__(self) -> None:
        if min(self.nodes, self.partial) < 1 or self.cells < 2:
            raise ValueError(f"{self} is too small: it needs at least 2 cells, 1 node and a partial of 1.")
        if self.channels < 1 or self.channels % self.partial:
            raise ValueError(f"channels={self.channels} must be a positive multiple of partial={self.partial}.")

    @property
    def fan_in(self) -> list[int]:
        """Edges into each node: from the cell's two inputs and from every earlier node."""
        return [2 + node for node in range(self.nodes)]


class MixedOperation(nn.Module):
    def __init__(self, space: Space, channels: int, stride: int) -> None:
        super().__init__()
        self.partial, self.active = space.partial, channels // space.partial
        self.branches = nn.ModuleList(OPERATIONS[name](self.active, stride) for name in space.operations)
        self.bypass = nn.Identity() if stride == 1 else nn.MaxPool2d(stride)

    def mix(self, x: Tensor, weights: Tensor) -> Tensor:
        return total([weight * branch(x) for weight, branch in zip(weights, self.branches, strict=True)])

    def forward(self, x: Tensor, weights: Tensor) -> Tensor:
        if self.partial == 1:
            return self.mix(x, weights)
        x = torch.cat([self.mix(x[:, : self.active], weights), self.bypass(x[:, self.active :])], 1)
        return x.unflatten(1, (self.partial, -1)).transpose(1, 2).flatten(1, 2)  # the next edge gets other channels


def total(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])


class Cell(nn.Module):
    def __init__(self, space: Space, inputs: list[int], channels: int, reduces: bool, follows_reduction: bool) -> None:
        super().__init__()
        self.reduces = reduces
        self.older = (Halve if follows_reduction else project)(inputs[0], channels)
        self.newer = project(inputs[1], channels)
        self.nodes = nn.ModuleList(
            nn.ModuleList(MixedOperation(space, channels, 2 if reduces and source < 2 else 1) for source in range(n))
            for n in space.fan_in
        )

    def forward(self, older: Tensor, newer: Tensor, weights: list[tuple[Tensor, Tensor]]) -> Tensor:
        states = [self.older(older), self.newer(newer)]
        for edges, (mixes, shares) in zip(self.nodes, weights, strict=True):
            incoming = zip(edges, states, mixes, shares, strict=True)
            states.append(total([share * edge(state, mix) for edge, state, mix, share in incoming]))
        return torch.cat(states[2:], 1)


class Network(nn.Module):
    """Build it on its device (`with torch.device(...)`): `.to()` does not move plain tensors."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        self.space = space
        channels, widths = space.channels, [3 * space.channels] * 2
        self.stem = nn.Sequential(
            nn.Conv2d(space.colours, widths[0], 3, padding=1, bias=False), nn.BatchNorm2d(widths[0])
        )
        self.cells = nn.ModuleList()
        reductions = {space.cells // 3, 2 * space.cells // 3} - {0}
        for index in range(space.cells):
            channels *= 2 if index in reductions else 1
            self.cells.append(Cell(space, widths, channels, index in reductions, index - 1 in reductions))
            widths = [widths[1], space.nodes * channels]
        self.head = nn.Linear(widths[1], space.classes)

        # Row 0 is for normal cells and row 1 for reduction cells. Alpha weighs operations and beta weighs edges.
        learnable = nn.Parameter if space.registered else Tensor.requires_grad_
        self.alpha = learnable(1e-3 * torch.randn(2, sum(space.fan_in), len(space.operations) + 1))
        self.beta = learnable(1e-3 * torch.randn(2, sum(space.fan_in)))

    def architecture(self) -> list[Tensor]:
        return [self.alpha, self.beta]

    def named_weights(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.named_parameters() if name not in ("alpha", "beta")}

    def weights(self) -> list[Tensor]:
        return list(self.named_weights().values())

    def mixture(self, reduces: bool) -> list[tuple[Tensor, Tensor]]:
        """For each node, the weights of its edges' operations and the weights of its edges."""
        mixes = self.alpha[int(reduces)].softmax(-1)[:, :-1].split(self.space.fan_in)
        shares = [edges.softmax(0) for edges in self.beta[int(reduces)].split(self.space.fan_in)]
        return list(zip(mixes, shares, strict=True))

    def forward(self, images: Tensor) -> Tensor:
        weights = {reduces: self.mixture(reduces) for reduces in (False, True)}
        older = newer = self.stem(images)
        for cell in self.cells:
            older, newer = newer, cell(older, newer, weights[cell.reduces])
        return self.head(newer.mean((2, 3)))

    @torch.no_grad()
    def genotype(self) -> dict[str, list[list[tuple[str, int]]]]:
        """For each kind of cell and each node, its two strongest edges as (operation, source)."""
        found: dict[str, list[list[tuple[str, int]]]] = {"normal": [], "reduction": []}
        for kind, nodes in found.items():
            for mixes, shares in self.mixture(kind == "reduction"):
                strength, best = (mixes * shares[:, None]).max(1)
                sources = sorted(strength.topk(2).indices.tolist())
                nodes.append([(self.space.operations[int(best[source])], source) for source in sources])
        return found
