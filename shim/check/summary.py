"""The figures of a report, from a comparison."""

from __future__ import annotations

import math

import torch

from shim.check import symptoms
from shim.check.compare import APART, FIRST_STEPS, Comparison, Measured, Series
from shim.check.report import Cost, Figures, OptimizerReport, StateReport, StepReport, WeightReport
from shim.check.trace import Trace


def _figures(measured: Measured) -> list[Figures]:
    columns = (measured.level.cosine, measured.level.ratio, -measured.most_noise(lambda run: -run.cosine))
    return [Figures(*row) for row in torch.stack(columns, -1).reshape(-1, 3).tolist()]


def _first_steps(series: Series) -> slice:
    """Up to three, as long as chaos has not set in."""
    noise = series.overall(series.gradient).most_noise(lambda run: run.distance)
    return slice(0, 1 + int((noise[1:FIRST_STEPS] < APART).cummin(0).values.sum()))


def _over(steps: slice, measured: Measured) -> list[Figures]:
    return _figures(measured.map(lambda run: run[steps].pooled(0)))


def _headroom(largest: float, half: torch.dtype) -> float:
    return math.log2(torch.finfo(half).max) - math.log2(largest) if largest else math.inf


def _gradient_headroom(largest: float, half: torch.dtype) -> float:
    """One that is finite beyond half's range never was in half, like an embedding's at O1."""
    return _headroom(largest, half if largest <= torch.finfo(half).max else torch.float32)


def _weights(series: Series, half: torch.dtype) -> list[WeightReport]:
    first = _first_steps(series)
    scaled = [step.largest_scaled for step in series.steps]
    pairs = zip(series.steps[first], series.reference[first], strict=True)
    lost = torch.stack([step.zeros - other.zeros for step, other in pairs]).mean(0).clamp(min=0)
    columns = (
        series.names,
        _over(first, series.gradient),
        _over(first, series.update),
        series.has_signal.tolist(),
        [_gradient_headroom(largest, half) for largest in torch.stack(scaled).amax(0).tolist()],
        lost.tolist(),
    )
    weights = [WeightReport(*row) for row in zip(*columns, strict=True)]
    distances = series.gradient.level[first].pooled(0).distance.nan_to_num(math.inf)
    return [weights[i] for i in torch.where(series.has_signal, distances, -1).argsort(descending=True).tolist()]


def optimizers(comparison: Comparison, natural: Trace, half: torch.dtype) -> list[OptimizerReport]:
    """`natural` is the run in which the loss scale started as the script has it."""
    reports = []
    for series in comparison.series:
        own = [step for step in natural.steps if step.optimizer == series.steps[0].optimizer and not step.late]
        first = _first_steps(series)
        gradient, update = series.overall(series.gradient), series.overall(series.update)
        history = zip([step.number for step in series.steps], _figures(gradient), _figures(update), strict=True)
        moving, staying = (flags(series).any(0) for flags in (symptoms.frozen_that_move, symptoms.live_that_stay))
        reports.append(
            OptimizerReport(
                name=series.steps[0].optimizer,
                steps=own[-1].number if own else 0,
                skipped=sum(step.skipped for step in own),
                scales=[(step.number, min(step.scales)) for step in own],
                gradient=_over(first, gradient)[0],
                update=_over(first, update)[0],
                history=[StepReport(*row) for row in history],
                weights=_weights(series, half),
                frozen_that_move=[name for name, flag in zip(series.names, moving, strict=True) if flag],
                live_that_stay=[name for name, flag in zip(series.names, staying, strict=True) if flag],
                first_steps=first.stop,
            )
        )
    return reports


def state(comparison: Comparison) -> list[StateReport]:
    """Of what moves at all, the worst first."""
    reports = []
    for group in comparison.groups:
        movement = group.movement.map(lambda run: run.pooled().pooled())
        if movement.level.own != 0 or movement.level.reference != 0:
            name = group.owner if len(group.names) > 1 else group.names[0]
            reports.append(
                (
                    movement.level.distance.nan_to_num(math.inf).item(),
                    StateReport(name, len(group.names), group.kept[0].is_half, _figures(movement)[0]),
                )
            )
    return [report for _, report in sorted(reports, key=lambda row: -row[0])]


def activation_headroom(trace: Trace, half: torch.dtype) -> dict[str, float]:
    layers = trace.start.layers if trace.start else {}
    return {name: _headroom(layer.largest, half) for name, layer in layers.items()}


def cost(trace: Trace) -> Cost:
    """Of the later half of the busiest optimizer's steps, when caches are warm, the time that a quarter beat."""
    steps = [step for step in trace.steps if not step.late]
    busiest = max(steps, key=lambda step: step.number).optimizer
    seconds = [step.seconds for step in steps if step.optimizer == busiest and math.isfinite(step.seconds)]
    later = sorted(seconds[len(seconds) // 2 :]) or [math.nan]
    return Cost(later[len(later) // 4], steps[-1].memory)
