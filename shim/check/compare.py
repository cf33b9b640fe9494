"""Lining runs up, and the arithmetic of comparing them. Nothing here has an opinion."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shim.check.trace import Kept, Step, Trace

FIRST_STEPS = 3  #: on which the figures and a verdict mostly rest
APART = 0.1  #: the distance between two runs' gradients from which they have parted


@dataclass(frozen=True)
class Agreement:
    """Of some vectors with float32's, as inner products. Those add up, so any vectors can be pooled into one."""

    own: Tensor  #: the squared norms
    reference: Tensor
    product: Tensor
    error: Tensor  #: the squared distances

    @classmethod
    def of(cls, rows: Tensor, reference: Tensor) -> Agreement:
        rows, reference = rows.double(), reference.double()
        terms = (rows.square(), reference.square(), rows * reference, (rows - reference).square())
        return cls(*(term.sum(-1) for term in terms))

    def map(self, function: Callable[[Tensor], Tensor]) -> Agreement:
        return Agreement(*map(function, (self.own, self.reference, self.product, self.error)))

    def __getitem__(self, index: object) -> Agreement:
        return self.map(lambda term: term[index])  # type: ignore[index]

    def pooled(self, dim: int = -1) -> Agreement:
        return self.map(lambda term: term.sum(dim))

    @property
    def cosine(self) -> Tensor:
        both_zero = (self.own == 0) & (self.reference == 0)
        return torch.where(both_zero, 1, self.product / (self.own.sqrt() * self.reference.sqrt()).clamp(min=1e-300))

    @property
    def ratio(self) -> Tensor:
        """Of the norms."""
        return torch.where(self.own == self.reference, 1, (self.own / self.reference).sqrt())

    @property
    def slope(self) -> Tensor:
        """How far the vector goes along float32's, as a share of it. Rounding noise leaves this near 1."""
        return self.product / self.reference.clamp(min=1e-300)

    @property
    def distance(self) -> Tensor:
        """As a share of float32's norm."""
        return (self.error / self.reference.clamp(min=1e-300)).sqrt()


@dataclass(frozen=True)
class Measured:
    """A level's agreement with float32, beside that of float32 runs that differ only by noise."""

    level: Agreement
    noise: list[Agreement]

    @classmethod
    def of(cls, rows: Sequence[Tensor]) -> Measured:
        """`rows` are the reference's, the level's, and then the other float32 runs'."""
        level, *noise = (Agreement.of(own, rows[0]) for own in rows[1:])
        return cls(level, noise)

    def map(self, function: Callable[[Agreement], Agreement]) -> Measured:
        return Measured(function(self.level), [function(run) for run in self.noise])

    def most_noise(self, measure: Callable[[Agreement], Tensor]) -> Tensor:
        return torch.stack([measure(run).nan_to_num(torch.inf, torch.inf) for run in self.noise]).amax(0)

    @property
    def is_repeatable(self) -> Tensor:
        """False where float32's own vector is only rounding error, like the gradient of a bias before a batch norm."""
        return self.most_noise(lambda run: -run.slope) < -0.5


@dataclass
class Series:
    """One optimizer's steps in all runs. Each `Measured` is indexed by step, then by weight."""

    steps: list[Step]  #: the level's
    reference: list[Step]
    edit: Measured
    gradient: Measured
    update: Measured

    @property
    def names(self) -> tuple[str, ...]:
        return self.reference[0].names

    @functools.cached_property
    def has_signal(self) -> Tensor:
        """By weight: whether float32's first gradient is more than rounding error, beside the other weights'."""
        squares = self.gradient.level.reference / self.reference[0].sizes.clamp(min=1)
        first = (squares > 0).int().argmax(0)
        start = self.gradient.map(lambda run: run[first, torch.arange(len(first))])
        typical = self.gradient.level.reference.sum(1)[first] / self.reference[0].sizes.sum()
        repeats = start.most_noise(lambda run: run.distance) < 0.2  # two rounding errors may well point the same way
        return repeats | (squares[first, torch.arange(len(first))] > 1e-6 * typical)

    def overall(self, measured: Measured) -> Measured:
        """By step. Adam makes full-size updates of gradients that are only noise, so their updates are left out."""
        chosen = self.has_signal if measured is self.update and self.has_signal.any() else slice(None)
        return measured.map(lambda run: run[:, chosen].pooled())


@dataclass
class Group:
    """Tensors that no optimizer owns, and how far they have moved. Indexed by picture, then by tensor."""

    owner: str
    names: list[str]
    kept: list[Kept]
    clocks: list[int]
    movement: Measured
    norms: Tensor  #: by tensor, at first


def horizon(trace: Trace) -> float:
    """The clock from which a run no longer does what float32 does, since it has skipped a step."""
    return next((step.clock for step in trace.steps if step.overflowed or step.late), torch.inf)


def _is_finite(step: Step) -> bool:
    return bool(step.gradient.isfinite().all() and step.update.isfinite().all())


@dataclass
class Comparison:
    """One process of a level's run, with the same process of float32 runs."""

    level: Trace
    reference: Trace
    noise: list[Trace]

    @property
    def _traces(self) -> list[Trace]:
        return [self.reference, self.level, *self.noise]

    @property
    def blow_up(self) -> Step | None:
        """The first step at which float32's loss and gradient are both a hundred times what they first were."""
        firsts: dict[str, Tensor] = {}
        for step in self.reference.steps:
            sizes = torch.tensor([sum(abs(each.loss) for each in step.passes), step.gradient.norm()], device="cpu")
            if not (sizes <= 100 * firsts.setdefault(step.optimizer, sizes)).any():
                return step
        return None

    @functools.cached_property
    def _end(self) -> float:
        diverged = (step.clock for step in self.reference.steps if not _is_finite(step))
        return min(horizon(self.level), next(diverged, torch.inf))

    @functools.cached_property
    def series(self) -> list[Series]:
        """An optimizer that gets more parameters starts a new series."""
        tables = [{(s.optimizer, s.number, len(s.names)): s for s in trace.steps} for trace in self._traces]
        common = [key for key in tables[0] if all(key in table for table in tables)]
        rows = [[table[key] for table in tables] for key in common if tables[1][key].clock < self._end]
        order = {row[0].optimizer: place for place, row in reversed(list(enumerate(rows)))}
        rows.sort(key=lambda row: order[row[0].optimizer])
        found = []
        for _, together in itertools.groupby(rows, lambda row: (row[0].optimizer, row[0].names)):
            runs = [list(steps) for steps in zip(*together, strict=True)]
            measured = {
                name: Measured.of([torch.stack([getattr(step, name) for step in steps]) for steps in runs])
                for name in ("edit", "gradient", "update")
            }
            found.append(Series(runs[1], runs[0], **measured))
        return found

    @functools.cached_property
    def groups(self) -> list[Group]:
        pictures = [{state.clock: state for state in trace.states} for trace in self._traces]
        clocks = [clock for clock in pictures[0] if clock <= self._end and all(clock in run for run in pictures)]
        rows = [{c: dict(zip(*run[c].values, strict=True)) for c in clocks} for run in pictures]
        members = defaultdict(list)
        for name, kept in pictures[1][clocks[-1]].kept.items() if clocks else ():
            seen = tuple(clock for clock in clocks if all(name in run[clock] for run in rows))
            if len(seen) > 1 and rows[0][seen[0]][name].isfinite().all():
                members[kept.owner, kept.is_half, kept.is_vital, seen].append((name, kept))
        found = []
        for (owner, _, _, seen), pairs in members.items():
            names = [name for name, _ in pairs]
            values = [torch.stack([torch.stack([run[c][name] for name in names]) for c in seen]) for run in rows]
            movement = Measured.of([value[1:] - value[0] for value in values])
            kinds = [kept for _, kept in pairs]
            found.append(Group(owner, names, kinds, list(seen[1:]), movement, values[0][0].norm(dim=1)))
        return found

    @functools.cached_property
    def layers(self) -> dict[str, tuple[Measured | None, Measured]]:
        """The input and the output of each module's first call."""
        runs = [trace.start.layers for trace in self._traces if trace.start]
        found = {}
        for name in [name for name in runs[0] if all(name in run for run in runs)]:
            inputs = [given for run in runs if (given := run[name].input) is not None]
            outputs = [run[name].output for run in runs]
            if outputs[0].isfinite().all():
                found[name] = Measured.of(inputs) if len(inputs) == len(runs) else None, Measured.of(outputs)
        return found

    @functools.cached_property
    def rounded_constants(self) -> list[str]:
        """Tensors that stay as they are in float32, and that the level stores with fewer digits. No layer's weights."""
        still = {
            name
            for group in self.groups
            for name, moved in zip(group.names, group.movement.level.reference.sum(0), strict=True)
            if moved == 0
        }
        ours, theirs = self.level.states[0], dict(zip(*self.reference.states[0].values, strict=True))
        return [
            name
            for name, row in zip(*ours.values, strict=True)
            if name in theirs and (name in still or not self.groups) and ours.kept[name].is_half
            if name.rpartition(".")[2] not in ("weight", "bias")
            if not row.equal(theirs[name]) and theirs[name].isfinite().all()
        ]
