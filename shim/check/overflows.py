"""What a run's overflows say: whether its scale has yet to settle, and whether its loop survives them."""

from __future__ import annotations

import math
from collections.abc import Iterator

from shim.check.processes import Run
from shim.check.symptoms import Kind, Symptom
from shim.check.trace import Trace


def _spoilt(trace: Trace) -> list[str]:
    """Weights and other state that began finite and are no longer."""
    latest = {step.optimizer: step for step in trace.steps}.values()
    names = [
        name
        for step in latest
        for name, is_finite in zip(step.names, step.update.isfinite().all(1), strict=True)
        if not is_finite
    ]
    first, last = (dict(zip(*trace.states[place].values, strict=True)) for place in (0, -1))
    vital = [name for name, kept in trace.states[-1].kept.items() if kept.is_vital and name in first]
    return names + [name for name in vital if first[name].isfinite().all() and not last[name].isfinite().all()]


def lower_scales(run: Run, by: float) -> list[float] | None:
    """Scales from which another run should skip nothing. None if this one skipped nothing, or not for its scale."""
    steps = [step for trace in run.trainers for step in trace.steps if not step.late]
    first = next((step for step in steps if step.overflowed), None)
    if first is None or (first.passes and not math.isfinite(first.passes[0].loss)):
        return None
    if has_crashed(run) or any(map(_spoilt, run.trainers)):
        return None
    count = max(len(step.scales) for step in steps)
    return [min(step.scales[i] for step in steps if i < len(step.scales)) / by for i in range(count)]


def has_crashed(run: Run) -> bool:
    """Before the injected overflow, after which the script may fail for reasons of its own."""
    return run.crashed and not any(trace.injected or any(step.late for step in trace.steps) for trace in run.traces)


def was_drilled(run: Run) -> bool:
    """Whether the run got its injected overflow, and all the steps after it."""
    return run.status is None and not run.timed_out and any(trace.injected for trace in run.traces)


def symptoms(run: Run) -> Iterator[Symptom]:
    for trace in run.trainers:
        first = next((step for step in trace.steps if step.overflowed), None)
        if first is None:
            continue
        origin = "an injected" if first.late else "an"
        since = [step for step in trace.steps if step.clock >= first.clock and step.optimizer == first.optimizer]
        if names := _spoilt(trace):
            text = f"{origin} overflow leaves values that are not finite"
            yield Symptom(Kind.OVERFLOW, first.clock, text, names, first)
        elif run.status is None and len(since) > 2 and all(step.skipped for step in since):
            stuck = [name for name, top in zip(since[-1].names, since[-1].largest, strict=True) if top.isinf()]
            text = f"every step after {origin} overflow is skipped, down to a loss scale of {min(since[-1].scales):g}"
            if first.late or len(since) > 30:
                yield Symptom(Kind.OVERFLOW, first.clock, text, stuck[::-1], first, ratio=0.0)
