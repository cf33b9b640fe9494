"""Differences from float32 that noise does not explain.

Noise is measured: it is what nudging the weights does to a float32 run, and it grows with the steps as chaos does.
A difference counts when it is several times that, and also above a floor below which it could do no harm.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shim.check.compare import Agreement, Comparison, Group, Measured, Series
from shim.check.trace import Step

MARGIN = 4.0  #: times the noise
_STALLED = 0.3  # of float32's norm
_UNRESOLVED = torch.finfo(torch.float16).eps / 8
_CHAOS = 0.5  # of the gradient's norm
_DRIFTED = 0.15
_VISIBLE = 16 * torch.finfo(torch.float32).eps  # a smaller movement, as a share of the value, is float32's rounding


class Kind(enum.IntEnum):
    """In the order in which they come in a step."""

    STATE = enum.auto()
    EDIT = enum.auto()
    FORWARD = enum.auto()
    LOSS = enum.auto()
    FROZEN = enum.auto()
    GRADIENT = enum.auto()
    UPDATE = enum.auto()
    OVERFLOW = enum.auto()


@dataclass(frozen=True)
class Symptom:
    kind: Kind
    clock: float
    text: str
    names: Sequence[str] = ()  #: the worst first
    step: Step | None = None
    reference: Step | None = None
    cosine: float = math.nan
    ratio: float = math.nan
    is_half: bool = False  #: whether the named tensors are stored in half
    owner: str = ""  #: of tensors that no optimizer owns
    is_swamped: bool = False  #: the gradient comes of a finite difference that half precision rounds away


def figures(agreement: Agreement) -> str:
    return f"cosine {agreement.cosine.item():.3f}, norm ratio {agreement.ratio.item():.3g}"


def _first(flags: Tensor) -> int | None:
    """The first index along the first dimension with any flag set."""
    rows = flags.reshape(len(flags), -1).any(1)
    return int(rows.int().argmax()) if rows.any() else None


def _worst(names: Sequence[str], flags: Tensor, badness: Tensor) -> list[str]:
    return [names[i] for i in badness.nan_to_num(math.inf).argsort(descending=True).tolist() if flags[i]]


def _lasting(flags: Tensor) -> Tensor:
    """Set where three steps in a row begin. One flipped ReLU upsets one step."""
    window = min(3, len(flags))
    return flags.unfold(0, window, 1).all(-1)


def _beyond(measured: Measured, measure: Callable[[Agreement], Tensor], brief: float, lasting: float) -> Tensor:
    """By step: beyond the noise, and either above `brief` once or above `lasting` three times in a row."""
    noise = measured.most_noise(measure).cummax(0).values
    steps = torch.arange(len(noise))
    noise = noise[(steps + steps.clamp(max=2)).clamp(max=len(noise) - 1)]  # chaos may set in a little sooner
    value = measure(measured.level)
    beyond = value > MARGIN * noise
    flags = beyond & (value > brief)
    held = _lasting(beyond & (value > lasting))
    flags[: len(held)] |= held
    return flags


def _typical(reference: Tensor) -> Tensor:
    """Squared norms to measure errors by. Rounding errors don't shrink with a gradient that happens to be small."""
    floor = torch.maximum(reference.median(0).values, 0.01 * reference.cummax(0).values)
    return torch.maximum(reference, floor).clamp(min=1e-300)


def _distance(run: Agreement) -> Tensor:
    return (run.error / _typical(run.reference)).sqrt()


def _size(run: Agreement) -> Tensor:
    """How far the norm is off, as a share."""
    return (run.own.sqrt() - run.reference.sqrt()).abs() / _typical(run.reference).sqrt()


def _stalled(measured: Measured) -> Tensor:
    return (measured.level.ratio < _STALLED) & measured.is_repeatable


def _symptom(series: Series, kind: Kind, t: int, text: str, names: list[str], seen: Agreement) -> Symptom:
    step = series.steps[t]
    return Symptom(kind, step.clock, text, names, step, series.reference[t], seen.cosine.item(), seen.ratio.item())


def _whole(series: Series, kind: Kind, measured: Measured, flags: Tensor) -> Iterator[Symptom]:
    if (t := _first(flags)) is not None:
        seen, errors = series.overall(measured).level[t], measured.level.error[t]
        names = _worst(series.names, errors.nan_to_num(math.inf) >= 0.01 * errors.nan_to_num().max(), errors)
        noun = "gradients that reach step" if kind is Kind.GRADIENT else "updates"
        how = f"differ from float32's ({figures(seen)})" if seen.own.isfinite() else "are not finite"
        yield _symptom(series, kind, t, f"the {noun} {how}", names, seen)


def _parts(series: Series, kind: Kind, measured: Measured, flags: Tensor, text: str) -> Iterator[Symptom]:
    if (t := _first(flags)) is not None:
        names = _worst(series.names, flags[t], measured.level.error[t])
        seen = measured.level[t, flags[t]].pooled()
        yield _symptom(series, kind, t, f"{text} ({figures(seen)})", names, seen)


def _matters(series: Series) -> Tensor:
    """By step and weight: whether float32 moves it, visibly, and not a hundred times less than the others."""
    moved, sizes = series.update.level.reference, series.reference[0].sizes
    norms = torch.stack([step.weight_norms for step in series.reference])
    average = moved.sum(1, keepdim=True) / sizes.sum()
    return (moved.sqrt() > _VISIBLE * norms) & (moved > 1e-4 * average * sizes) & series.has_signal


def frozen_that_move(series: Series) -> Tensor:
    """By step and weight: float32's backward gives it a gradient, the script takes that away, and here it stays."""
    made = torch.stack([step.largest for step in series.reference])
    taken = (series.gradient.level.reference == 0) & (series.gradient.most_noise(lambda run: run.own) == 0)
    return taken & (made > 0) & (series.gradient.level.own.sqrt() > 0.1 * made) & (series.update.level.own > 0)


def live_that_stay(series: Series) -> Tensor:
    """By step and weight. Only for a weight that stays in most steps: runs that have parted differ in any one."""
    matters = _matters(series)
    stays = _stalled(series.update) & matters
    return _lasting(stays) & (2 * stays.sum(0) > matters.sum(0))


def _swamped(series: Series) -> Tensor:
    """By step: a finite difference that no half dtype can resolve, and a gradient that shows it.

    Noise is no excuse here. Such a radius makes float32 sensitive too, through the few ReLUs that it flips.
    """
    pairs = zip(*([step.perturbation for step in steps] for steps in (series.steps, series.reference)), strict=True)
    is_tiny = torch.tensor([exact.size < _UNRESOLVED and not ours.is_float32 for ours, exact in pairs], device="cpu")
    cosines = series.overall(series.gradient).level.cosine
    return is_tiny & (cosines < 0.9) & (cosines[:5].mean() < 0.9)


def _drift(series: Series) -> Tensor:
    """By step: how far the earlier updates were off. One flipped ReLU can do that, and later gradients follow."""
    so_far = _distance(series.overall(series.update).level).nan_to_num(0).cummax(0).values.clamp(max=0.3)
    return torch.cat([so_far.new_zeros(1), so_far[:-1]])


def _of_gradients(series: Series, eps: float) -> Iterator[Symptom]:
    measured, overall = series.gradient, series.overall(series.gradient)
    floor = max(0.05, 16 * eps)
    flags = _beyond(overall, _distance, 0.3 + floor, floor) | _beyond(overall, _size, 0.2 + floor, floor)
    flags &= _distance(overall.level) > _drift(series)
    swamped = _swamped(series)
    flags |= swamped | ~overall.level.own.isfinite()
    for symptom in _whole(series, Kind.GRADIENT, measured, flags):
        yield replace(symptom, is_swamped=bool(swamped[_first(flags)]))

    # Where terms cancel, a small gradient has the rounding errors of a large one, but never more than all together.
    rounding = overall.most_noise(lambda run: run.error).cummax(0).values + eps**2 * overall.level.reference
    is_large = measured.level.error > 4 * rounding[:, None]
    flags = (
        _beyond(measured, _distance, 2.0, 2 * floor)
        & is_large
        & (_distance(measured.level) > 3 * _drift(series)[:, None])
    )
    yield from _parts(series, Kind.GRADIENT, measured, flags, "some gradients differ from float32's")
    flags = _lasting(_stalled(measured) & _matters(series))
    yield from _parts(series, Kind.GRADIENT, measured, flags, "some gradients are lost")
    text = "weights that the script freezes in float32 get gradients and move"
    yield from _parts(series, Kind.FROZEN, series.update, frozen_that_move(series), text)


def _of_updates(series: Series) -> Iterator[Symptom]:
    """With wide floors, since Adam turns the sign of a tiny gradient into a whole step."""
    overall = series.overall(series.update)
    flags = _beyond(overall, _distance, 2.0, 0.6) | _beyond(overall, _size, 0.9, 0.3)
    is_finite = series.update.level.own.sum(1).isfinite()
    yield from _whole(series, Kind.UPDATE, series.update, flags | ~is_finite)
    yield from _parts(
        series, Kind.UPDATE, series.update, live_that_stay(series), "weights that train in float32 hardly move"
    )

    so_far = series.edit.map(lambda run: run.map(lambda term: term.cumsum(0)))
    is_visible = series.edit.level.reference.cummax(0).values.sqrt() > _VISIBLE * series.reference[0].weight_norms
    flags = _stalled(so_far) & is_visible
    yield from _parts(
        series, Kind.EDIT, so_far, flags & flags[-1], "the script's edits of weights between steps are lost"
    )


def _has_drifted(group: Group, eps: float) -> Tensor:
    """By picture: off by a good part of the way that it has come, and by more than rounding it once explains."""
    pooled = group.movement.map(lambda run: run.pooled())
    noise = pooled.most_noise(lambda run: run.error).cummax(0).values
    share = 0.6 + sum(kept.size for kept in group.kept) ** -0.5  # of a rounding step. Few elements may be unlucky.
    rounding = (share * eps) ** 2 * (group.norms.square().sum() + pooled.level.reference)
    return (pooled.level.distance > _DRIFTED) & (pooled.level.error > torch.maximum(MARGIN**2 * noise, rounding))


def _of_group(group: Group, eps: float) -> Iterator[Symptom]:
    """Movement is pooled over the group and over time: one small tensor may rightly stay within a rounding step."""
    so_far = group.movement.map(lambda run: run.pooled().map(lambda term: term.cumsum(0)))
    seen, kept, norm = so_far.level, group.kept[0], group.norms.norm()
    moving = group.movement.level.reference[-1].sqrt() > _VISIBLE * group.norms
    is_visible = moving.any() & so_far.is_repeatable
    count = sum(min(each.size, 251) for each, moves in zip(group.kept, moving, strict=True) if moves)
    aside = (seen.distance**2 - (seen.slope - 1) ** 2).clamp(min=0).sqrt()  # the part of the error that is no bias
    allowed = MARGIN * torch.maximum(so_far.most_noise(lambda run: (run.slope - 1).abs()), aside / max(count, 1) ** 0.5)
    largest = torch.maximum(seen.reference, so_far.most_noise(lambda run: run.own)).sqrt()
    least = -so_far.most_noise(lambda run: -run.own.minimum(run.reference))
    stays = seen.own < _STALLED**2 * least
    has_begun = is_visible.cummax(0).values
    always_stays = bool((stays | ~has_begun).all())  # once chaos has set in, one run may just be calmer than another
    signs = {"hardly moves": has_begun & stays & (always_stays | (seen.ratio < 0.02) | (is_visible & kept.is_half))}
    if kept.is_vital:
        is_biased = (seen.slope - 1).abs() > allowed.clamp(min=0.5)
        signs["moves otherwise than in float32"] = is_visible & (is_biased | _has_drifted(group, eps))
        signs["moves far more than in float32"] = seen.own.sqrt() > 20 * torch.maximum(largest, eps * norm / 4)
        signs["is not finite"] = ~seen.own.isfinite() & seen.reference.isfinite()
    found = [(t, text) for text, flags in signs.items() if (t := _first(flags & flags[-1])) is not None]
    if found:
        t, text = min(found, key=lambda pair: pair[0])
        errors = group.movement.level.error.sum(0)
        names = _worst(group.names, errors != 0, errors)
        text = f"{group.owner if len(group.names) > 1 else names[0]}, which no optimizer owns, {text}"
        cosine, ratio = seen.cosine[-1].item(), seen.ratio[-1].item()
        text += f" ({figures(seen[-1])})" if math.isfinite(cosine) else ""
        yield Symptom(
            Kind.STATE,
            group.clocks[t],
            text,
            names,
            cosine=cosine,
            ratio=ratio,
            is_half=kept.is_half,
            owner=group.owner,
        )


def first_bad_layer(comparison: Comparison, eps: float) -> tuple[str, Agreement] | None:
    """The module whose own code first goes wrong. If a layer's input is already wrong, that is the one around it."""

    def is_bad(measured: Measured | None) -> bool:
        if measured is None or not measured.level.reference.isfinite():
            return False
        allowed = (MARGIN * measured.most_noise(lambda run: run.distance)).clamp(min=16 * eps)
        return not measured.level.distance <= allowed

    called = list(comparison.layers)
    for name, (given, output) in comparison.layers.items():
        if is_bad(output):
            around = [other for other in called if name.startswith(f"{other}.")]
            if given is not None and is_bad(given) and around:
                return max(around, key=len), given.level
            return name, output.level
    return None


def constants_near(comparison: Comparison, layer: str) -> list[str]:
    """Rounded tensors of this layer, else of the nearest module around it that has any."""
    while layer:
        if names := [name for name in comparison.rounded_constants if name.rpartition(".")[0] == layer]:
            return names
        layer = layer.rpartition(".")[0]
    return []


def _of_forward(comparison: Comparison, eps: float) -> Iterator[Symptom]:
    """Only beside a rounded constant: other layers may differ harmlessly, by a mask's value or a tie in top-k."""
    if (bad := first_bad_layer(comparison, eps)) and (constants := constants_near(comparison, bad[0])):
        text = f"the forward pass departs from float32 in {bad[0]} ({figures(bad[1])})"
        yield Symptom(Kind.FORWARD, 0, text, constants, comparison.level.steps[0], comparison.reference.steps[0])


def _of_losses(comparison: Comparison) -> Iterator[Symptom]:
    """Up to the first overflow. After one, a script may well compute a loss from gradients that are not finite."""
    reference = {(step.optimizer, step.number): step for step in comparison.reference.steps}
    for step in comparison.level.steps:
        other = reference.get((step.optimizer, step.number))
        if step.late or other is None or not all(math.isfinite(each.loss) for each in other.passes):
            return
        if step.passes and not math.isfinite(step.passes[0].loss):
            yield Symptom(Kind.LOSS, step.clock, "the loss is not finite", (), step, other)
        if step.overflowed:
            return


def _chaos_begins(comparison: Comparison) -> float:
    """The clock of the first step whose gradient is mostly noise even in float32. From there, runs part ways."""
    clocks = [math.inf]
    for series in comparison.series:
        noise = series.overall(series.gradient).most_noise(_distance)
        if (t := _first(noise > _CHAOS)) is not None:
            clocks.append(series.steps[t].clock)
    return min(clocks)


def _may_be_chance(symptom: Symptom) -> bool:
    """Between runs that have parted. Not a lost edit, a freeze, half storage, a tiny radius or a tenfold error."""
    is_free = symptom.kind in (Kind.GRADIENT, Kind.UPDATE, Kind.STATE) and not (symptom.is_half or symptom.is_swamped)
    return is_free and 0.1 < symptom.ratio < 10


def find(comparison: Comparison, eps: float) -> list[Symptom]:
    """The earliest first. `eps` is that of the level's half dtype."""
    found = [*_of_forward(comparison, eps), *_of_losses(comparison)]
    for series in comparison.series:
        found += [*_of_gradients(series, eps), *_of_updates(series)]
    for group in comparison.groups:
        found += _of_group(group, eps)
    parted = _chaos_begins(comparison)
    found = [symptom for symptom in found if symptom.clock <= parted or not _may_be_chance(symptom)]
    return sorted(found, key=lambda symptom: (symptom.clock, symptom.kind))
