"""A report for the terminal. It ends with the verdict, which is what stays on the screen."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Sequence

from shim.check.report import Cost, Fault, Figures, LevelReport, OptimizerReport, Report

_WIDTH = 110
_WORST = 2  # of the weights, and twice as many of the other tensors


def listing(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def cost(spent: Cost | None) -> str:
    if spent is None:
        return "no step"
    time = f"{spent.seconds_per_step * 1e3:.1f} ms a step, " if math.isfinite(spent.seconds_per_step) else ""
    return f"{time}peak memory {spent.peak_memory / 2**20:,.0f} MiB"


def place(fault: Fault) -> str:
    step = f"At step {fault.step}{f' of {fault.optimizer}' if fault.optimizer else ''}, " if fault.step else ""
    return f"{step}{fault.what}." if step else f"{fault.what[0].upper()}{fault.what[1:]}."


def misbehaving(optimizer: OptimizerReport) -> Iterator[tuple[str, list[str]]]:
    if optimizer.frozen_that_move:
        yield "frozen in float32, but moving", optimizer.frozen_that_move
    if optimizer.live_that_stay:
        yield "live in float32, but not moving", optimizer.live_that_stay


def _rows(level: LevelReport) -> Iterator[tuple[str, Figures]]:
    for optimizer in level.optimizers:
        first, last = optimizer.history[0].step, optimizer.history[optimizer.first_steps - 1].step
        steps = f"step {first}" if first == last else f"steps {first}-{last}"
        yield f"{optimizer.name}: gradients, {steps}", optimizer.gradient
        yield from ((f"  worst: {weight.name}", weight.gradient) for weight in optimizer.weights[:_WORST])
        yield from (
            (f"{optimizer.name}: gradients, step {each.step}", each.gradient)
            for fault in level.faults
            for each in optimizer.history[optimizer.first_steps :]
            if (fault.kind, fault.optimizer, fault.step) == ("gradient", optimizer.name, each.step)
        )
        yield f"{optimizer.name}: updates, {steps}", optimizer.update
        with_signal = [weight for weight in optimizer.weights if weight.has_signal]
        for weight in sorted(with_signal, key=lambda weight: weight.update.cosine)[:1]:
            yield f"  worst: {weight.name}", weight.update
    for state in level.state[: 2 * _WORST]:
        yield f"no optimizer: {state.name}{' (half)' * state.is_half}", state.movement


def _table(level: LevelReport) -> Iterator[str]:
    if rows := list(_rows(level)):
        width = max(len(name) for name, _ in rows)
        yield f"  {'against float32':<{width}} {'cosine':>8} {'norm ratio':>11} {'noise cosine':>13}"
        for name, seen in rows:
            yield f"  {name:<{width}} {seen.cosine:8.4f} {seen.norm_ratio:11.4g} {seen.noise_cosine:13.4f}"


def _scaling(optimizer: OptimizerReport) -> Iterator[str]:
    scale = f", loss scale {optimizer.scales[-1][1]:g}" if optimizer.scales else ""
    tightest = min(optimizer.weights, key=lambda weight: weight.headroom)
    emptiest = max(optimizer.weights, key=lambda weight: weight.underflow * weight.has_signal)
    share = round(emptiest.underflow * emptiest.has_signal, 3)
    underflow = f"{share:.1%} ({emptiest.name})" if share else "none"
    yield f"  {optimizer.name}: skipped {optimizer.skipped} of {optimizer.steps} steps{scale}"
    yield f"    least headroom {tightest.headroom:.1f} bits ({tightest.name}), most underflow {underflow}"
    yield from (f"    {label}: {listing(names)}" for label, names in misbehaving(optimizer))


def _level(level: LevelReport) -> Iterator[str]:
    yield f"{level.name}: {'NOT SAFE' if level.faults else 'safe'}; {cost(level.cost)}"
    yield from _table(level)
    for optimizer in level.optimizers:
        yield from _scaling(optimizer)
    yield f"  injected overflow: {level.injected_overflow}"


def _labelled(label: str, text: str) -> Iterator[str]:
    first, *rest = text.splitlines()
    options = dict(initial_indent=f"  {label:<8}", subsequent_indent=" " * 10)
    yield from textwrap.wrap(first, _WIDTH, break_long_words=False, break_on_hyphens=False, **options)  # type: ignore[arg-type]
    yield from (f"{'':10}{line}" for line in rest)


def _explanation(fault: Fault, explained: set[str]) -> Iterator[str]:
    explained.add(fault.cause)
    details = {"Where:": listing(fault.names), "Cause:": fault.cause, "See:": fault.line, "Remedy:": fault.remedy}
    for label, text in details.items():
        yield from _labelled(label, text) if text else ()


def _faults(level: LevelReport, explained: set[str]) -> Iterator[str]:
    first, *later = level.faults
    yield from _labelled(level.name.split()[0], f"{' '.join(level.name.split()[1:])} {place(first)}".strip())
    if is_new := first.cause not in explained:
        yield from _explanation(first, explained)
    for fault in later:
        if fault.kind == "overflow" and fault.cause not in explained:  # the first fault's remedy won't cure it
            yield from ("", *_labelled("Also:", place(fault)))
            yield from _explanation(fault, explained)
        elif is_new:
            yield from _labelled("Also:", f"{place(fault)} {listing(fault.names, 2)}")


def _lines(report: Report) -> Iterator[str]:
    if report.output:
        yield from ("The script's last lines:", textwrap.indent(report.output, "  | "), "")
    if report.float32:
        yield from (f"O0, float32: {cost(report.float32)}", "")
    for level in report.levels:
        yield from (*_level(level), "")
    yield from (
        textwrap.fill(f"Note: {note}", _WIDTH, break_long_words=False, break_on_hyphens=False) for note in report.notes
    )
    yield report.verdict
    explained: set[str] = set()
    for level in report.levels:
        yield from _faults(level, explained) if level.faults else ()
    if report.fastest_safe_command:
        yield from ("The fastest safe command:", f"  {report.fastest_safe_command}")


def render(report: Report) -> str:
    """Control characters in the script's names and output are shown, not obeyed."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], "\n".join(_lines(report)))
