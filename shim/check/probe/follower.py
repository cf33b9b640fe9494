"""One optimizer's weights and gradients, from one step to the next."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shim.check.probe.sketch import elements, sketches
from shim.check.trace import Pass, Step

_SINGLE_STEPS = 32  # later ones are summed, in stretches that double, so that a trace hardly grows
_MOST_PASSES = 8


def weights_of(record: Any) -> list[Tensor]:
    """As the model has them, in an order that is the same at every level."""
    halves = {id(master): weight for master, weight in zip(record.table.masters, record.table.weights, strict=True)}
    return [halves.get(id(param), param) for param in _params_of(record)]


def _params_of(record: Any) -> list[Tensor]:
    return list({id(param): param for group in record.optimizer.param_groups for param in group["params"]}.values())


def _values(record: Any) -> Tensor:
    """What lasts is the master, since each step copies it down."""
    return sketches(_params_of(record))


class Follower:
    before: Tensor  #: the weights, as the step began
    _gradient: Tensor
    _is_live: Tensor

    def __init__(self) -> None:
        self.label = ""
        self.names: tuple[str, ...] = ()
        self.in_step = False
        self._ids: list[int] = []
        self._after: Tensor | None = None
        self._passes: list[Pass] = []
        self._largest: dict[int, float] = {}  #: by the weight's id
        self._largest_scaled: dict[int, float] = {}
        self._zeros: dict[int, float] = {}
        self._last_time = math.nan
        self._held: Step | None = None

    def knows(self, record: Any) -> bool:
        return self._ids == list(map(id, weights_of(record)))

    def learn_names(self, record: Any, names: dict[int, str]) -> None:
        self._ids, self._after = list(map(id, weights_of(record))), None
        self.names = tuple(names.get(key, f"parameter {place}") for place, key in enumerate(self._ids))

    def note_pass(self, done: Pass, extents: dict[int, list[float]]) -> None:
        self._passes = [*self._passes, done][:_MOST_PASSES]
        for key, (largest, _, zeros) in extents.items():
            largest = largest if math.isfinite(largest) else math.inf
            self._largest[key] = max(self._largest.get(key, 0.0), largest)
            self._largest_scaled[key] = max(self._largest_scaled.get(key, 0.0), largest * done.scale)
            self._zeros.setdefault(key, zeros)  # later passes of an unscaled run see the sum so far

    def begin_step(self, record: Any) -> None:
        self.in_step = True
        self.before, self._gradient = _values(record), sketches(param.grad for param in _params_of(record))
        self._is_live = torch.tensor([weight.requires_grad for weight in weights_of(record)], device="cpu")

    def end_step(self, record: Any, now: float) -> dict[str, Any]:
        """The fields of a `Step` that are about the weights."""
        after = _values(record)
        edit = self.before - (self.before if self._after is None else self._after)
        fields = dict(
            names=self.names,
            sizes=torch.tensor([len(elements(weight)) for weight in weights_of(record)], device="cpu"),
            weight_norms=self.before.norm(dim=1),
            edit=torch.where(self._is_live[:, None], edit, 0).float(),
            gradient=self._gradient.float(),
            update=(after - self.before).float(),
            largest=torch.tensor([self._largest.get(key, 0.0) for key in self._ids], device="cpu"),
            largest_scaled=torch.tensor([self._largest_scaled.get(key, 0.0) for key in self._ids], device="cpu"),
            zeros=torch.tensor([self._zeros.get(key, 0.0) for key in self._ids], device="cpu"),
            passes=self._passes,
            seconds=now - self._last_time,
        )
        self.in_step, self._after, self._last_time = False, after, now
        self._passes, self._largest, self._largest_scaled, self._zeros = [], {}, {}, {}
        return fields

    def hold(self, step: Step | None, flush: bool) -> Step | None:
        """Add a step to those not yet written. Returns their sum when it is due."""
        held = self._held
        if step is None or held is None or held.names != step.names:
            held = step or held
        else:
            sums = {name: getattr(held, name) + getattr(step, name) for name in ("edit", "gradient", "update")}
            peaks = {name: getattr(held, name).maximum(getattr(step, name)) for name in ("largest", "largest_scaled")}
            held = replace(step, **sums, **peaks)
        is_due = held is not None and (
            flush or held.late or held.overflowed or held.number <= _SINGLE_STEPS or held.number.bit_count() == 1
        )
        self._held = None if is_due else held
        return held if is_due else None
