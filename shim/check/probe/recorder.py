"""The listener that writes a run down, step by step, and ends it."""

from __future__ import annotations

import contextlib
import math
import resource
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

import shim as amp
from shim.check.probe import census, seeds
from shim.check.probe.first_forward import LayerWatcher, Nudge, PerturbationWatcher, before_next_forward
from shim.check.probe.follower import Follower, weights_of
from shim.check.probe.sketch import extents
from shim.check.probe.state import StateWatcher
from shim.check.trace import Orders, Pass, Perturbation, Start, Step
from shim.core.events import BackwardPass, Listener
from shim.core.policy import HALVES

_MOST_SKIPS = 45  # in a row. A dynamic scale reaches its floor after 40.
_MOST_PASSES = 2000  # without a step
_CLOSELY_WATCHED = 4  # steps
_MOST_WARNINGS = 5
_LATE_STEPS = 3  # of each optimizer: one that overflows, and two to recover


def _peak_memory() -> int:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _is_pictured(clock: int) -> bool:
    """0, 1, 2, 3, 4, 6, 8, 12, 16 and so on: few pictures, most of them early."""
    return clock < 4 or clock // (clock & -clock) in (1, 3)


class Recorder(Listener):
    def __init__(self, orders: Orders, write: Callable[[str, object], None], finish: Callable[[], NoReturn]) -> None:
        self._orders, self._write, self._finish = orders, write, finish
        self._models: list[weakref.ref[nn.Module]] = []
        self._followers: weakref.WeakKeyDictionary[Any, Follower] = weakref.WeakKeyDictionary()
        self._labels: dict[tuple[Any, ...], str] = {}
        self._nudge, self._state = Nudge(orders.nudge, orders.nudge_seed), StateWatcher()
        self._layers: LayerWatcher | None = None
        self._perturbations: PerturbationWatcher | None = None
        self._optimizer_count = self._clock = self._idle_passes = self._skips_in_a_row = 0
        self._calls: Counter[str] = Counter()  #: by optimizer
        self._taken: Counter[str] = Counter()
        self._late_calls: Counter[str] | None = None  #: None until the steps to compare are over
        self._injected: set[str] = set()
        self._ever_trained = WeakIdKeyDictionary()
        self._warnings: set[str] = set()
        self._overflowed = False
        self._own_seconds = 0.0

    @property
    def has_stepped(self) -> bool:
        return self._clock > 0

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[float]:
        """Yields the time that the script itself has used."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        began = time.perf_counter()
        with torch.no_grad(), amp.disable_casts():
            yield began - self._own_seconds
        self._own_seconds += time.perf_counter() - began

    def _live_models(self) -> list[nn.Module]:
        return [model for reference in self._models if (model := reference()) is not None]

    def look(self) -> census.Census:
        return census.take(self._live_models())

    def warned(self, message: str) -> None:
        if message not in self._warnings and len(self._warnings) < _MOST_WARNINGS:
            self._warnings.add(message)
            self._write("warnings", message)

    def initialized(self, models: Sequence[nn.Module], records: Sequence[Any], policy: Any) -> None:
        if self._clock == 0:
            if not self._optimizer_count:
                self._write("level", policy.level)
            if self._layers is None and self._orders.layers:
                self._layers, self._perturbations = LayerWatcher(), PerturbationWatcher(self._live_models)
        if records or self._clock == 0:  # later models without an optimizer are throw-away ones, as in DARTS
            known = self._live_models()
            self._models = [weakref.ref(model) for model in (*known, *(new for new in models if new not in known))]
        new = [record for record in records if record not in self._followers]
        self._followers.update({record: Follower() for record in new})
        if new:
            self._optimizer_count += len(new)
            self._write("optimizers", self._optimizer_count)
            self._set_scales()
            self._owned()
        if new or self._clock == 0:
            before_next_forward(self._set_up)

    def _set_up(self) -> None:
        self._set_scales()
        if self._orders.nudge and self._clock == 0:
            trained = [weight for record in self._followers for weight in weights_of(record) if weight.requires_grad]
            self._nudge.apply(self._live_models(), trained)

    def _set_scales(self) -> None:
        """A fault that comes of scaling must not be in the reference too. A run that skips has no step to compare."""
        for record in self._followers:
            for loss_id, scaler in enumerate(record.scalers):
                if self._orders.unscaled:
                    scaler.value = 1.0
                elif scaler.dynamic and loss_id < len(self._orders.first_scales):
                    scaler.value = min(scaler.value, self._orders.first_scales[loss_id])

    def pass_began(self, backward: BackwardPass) -> None:
        if self._late_calls is None or not backward.scaled_loss.requires_grad:
            return
        labels = {self._followers[record].label for record in backward.records if record.scalers[0].dynamic}
        if labels - self._injected:
            self._injected |= labels
            self._write("injected", True)
            backward.scaled_loss.register_hook(lambda grad: grad * math.inf)

    def backward_done(self, backward: BackwardPass) -> None:
        with self._off_the_clock():
            tensors, grads = backward.scaled_grads()
            scale = float(backward.scale)
            sizes = extents(grads)
            sizes[:, :2] /= scale
            done = Pass(backward.loss.sum().item(), scale, sizes[:, 1].norm().item(), census.current_line())
            by_id = {
                id(t): row for t, grad, row in zip(tensors, grads, sizes.tolist(), strict=True) if grad is not None
            }
            for record in backward.records:
                self._followers[record].note_pass(done, by_id)
                self._overflowed |= record.scalers[0].dynamic and not sizes[:, 0].isfinite().all().item()
        self._idle_passes += 1
        if self._idle_passes >= _MOST_PASSES:
            self._finish()

    def before_step(self, record: Any) -> None:
        follower = self._followers[record]
        if follower.in_step:  # a closure was called again
            return
        with self._off_the_clock():
            is_last = self._late_calls is not None or max(self._taken.values(), default=0) + 1 == self._orders.steps
            is_pictured = is_last or _is_pictured(self._clock)
            if is_pictured or not follower.knows(record):
                found = self.look()
                if not follower.knows(record):
                    follower.learn_names(record, found.names)
                    follower.label = follower.label or self._label(record, follower.names)
                if is_pictured:
                    self._write("states", self._state.picture(self._clock, found, self._owned()))
            follower.begin_step(record)
            if self._clock == 0:
                self._write("start", self._start(record, follower.before, found))

    def _owned(self) -> list[Tensor]:
        """A weight that has always been frozen is the script's to maintain, as a momentum encoder's is."""
        weights = [weight for record in self._followers for weight in weights_of(record)]
        self._ever_trained.update({weight: True for weight in weights if weight.requires_grad})
        masters = [master for record in self._followers for master in record.table.masters]
        return [weight for weight in weights if weight in self._ever_trained] + masters

    def _label(self, record: Any, names: tuple[str, ...]) -> str:
        """An optimizer that is made anew for each round counts as one."""
        kind = type(record.optimizer).__name__
        if (kind, names) not in self._labels:
            earlier = sum(other == kind for other, _ in self._labels)
            self._labels[kind, names] = f"{kind} #{earlier + 1}" if earlier else kind
        return self._labels[kind, names]

    def _start(self, record: Any, weights: Tensor, found: census.Census) -> Start:
        models = {found.models[id(model)]: model for model in self._live_models()}
        paths = {id(part): path for name, model in models.items() for path, part in model.named_modules(prefix=name)}
        policy = record.policy
        return Start(
            half=policy.half if policy.casts or policy.model_dtype in HALVES else None,
            dynamic=record.scalers[0].dynamic,
            casts_model=policy.model_dtype in HALVES,
            has_masters=bool(policy.masters),
            models=list(models),
            weights=weights.sum(0),
            generators=seeds.checksum(),
            layers=self._layers.close(paths) if self._layers else {},
            sources=census.sources(),
        )

    def after_step(self, record: Any) -> None:
        follower = self._followers[record]
        if not follower.in_step:  # its closure was never called
            return
        with self._off_the_clock() as now:
            skipped = amp.status(record.optimizer).last_step_skipped
            self._calls[follower.label] += 1
            step = Step(
                optimizer=follower.label,
                number=self._calls[follower.label],
                clock=self._clock,
                scales=[scaler.value for scaler in record.scalers],
                skipped=skipped,
                overflowed=self._overflowed or skipped,
                late=self._late_calls is not None,
                perturbation=self._perturbations.take() if self._perturbations else Perturbation(),
                memory=_peak_memory(),
                line=census.current_line(),
                **follower.end_step(record, now),
            )
            self._clock, self._idle_passes, self._overflowed = self._clock + 1, 0, False
            if self._perturbations and self._clock == _CLOSELY_WATCHED:
                self._perturbations.close()
            self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
            self._taken[follower.label] += not skipped
            is_over = self._late_calls is None and self._has_enough()
            for other in self._followers.values() if is_over else [follower]:
                if ready := other.hold(step if other is follower else None, flush=is_over):
                    self._write("steps", ready)
        self._go_on_or_finish(follower.label, is_over)

    def _has_enough(self) -> bool:
        """Each optimizer that steps at all should have its steps, within reason."""
        wanted, most = self._orders.steps, max(self._taken.values())
        all_have = most >= wanted and min(self._taken.values()) >= wanted
        gave_up = self._skips_in_a_row >= _MOST_SKIPS or self._clock >= 6 * wanted + 2 * _MOST_SKIPS
        return all_have or most >= 3 * wanted or gave_up

    def _go_on_or_finish(self, label: str, is_over: bool) -> None:
        if is_over:
            if not (self._orders.inject and any(record.scalers[0].dynamic for record in self._followers)):
                self._finish()
            self._late_calls = Counter(dict.fromkeys(self._calls, 0))
        elif self._late_calls is not None:
            self._late_calls[label] += 1
            if min(self._late_calls.values()) >= _LATE_STEPS or self._late_calls.total() >= 8 * _LATE_STEPS:
                self._finish()
