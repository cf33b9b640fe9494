"""A report as one HTML page, which loads nothing and runs nothing. Any string that is not `Html` is escaped."""

from __future__ import annotations

import html
import math
from collections.abc import Iterable, Iterator, Sequence
from importlib import resources

from shim.check import text
from shim.check.plots import plot
from shim.check.report import Cost, Fault, Figures, LevelReport, OptimizerReport, Report

_SHOWN_ROWS = 6  # the others are folded away
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">"""


class Html(str):
    """Markup of ours."""


def _tag(name: str, *children: object, **attributes: str) -> Html:
    inside = "".join(child if isinstance(child, Html) else html.escape(str(child)) for child in children)
    written = "".join(f' {key.rstrip("_")}="{html.escape(value)}"' for key, value in attributes.items())
    return Html(f"<{name}{written}>{inside}</{name}>")


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> Html:
    body = (_tag("tr", *(_tag("td", cell) for cell in row)) for row in rows)
    return _tag("div", _tag("table", _tag("tr", *(_tag("th", head) for head in heads)), *body), class_="scroll")


def _long_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[Html]:
    yield _table(heads, rows[:_SHOWN_ROWS])
    if rest := rows[_SHOWN_ROWS:]:
        yield _tag("details", _tag("summary", f"The other {len(rest)}"), _table(heads, rest))


def _figures(figures: Figures) -> list[str]:
    return [f"{figures.cosine:.4f}", f"{figures.norm_ratio:.4g}", f"{figures.noise_cosine:.4f}"]


def _bits(headroom: float) -> str:
    return "overflows" if headroom == -math.inf else f"{headroom:.1f}" if math.isfinite(headroom) else "all zero"


def _cost(cost: Cost | None) -> list[str]:
    return [f"{cost.seconds_per_step * 1e3:.1f}", f"{cost.peak_memory / 2**20:,.0f}"] if cost else ["", ""]


def _outcome(level: LevelReport) -> Html:
    return _tag("b", "not safe", class_="fault") if level.faults else _tag("b", "safe", class_="safe")


def _fault(level: LevelReport, fault: Fault) -> Html:
    entries = {
        level.name: _tag("b", text.place(fault)),
        "Where": fault.names and _tag("code", text.listing(fault.names)),
        "Likely cause": fault.cause,
        "See": fault.line and _tag("code", fault.line),
        "Remedy": fault.remedy,
    }
    return _tag("dl", *(Html(_tag("dt", label) + _tag("dd", entry)) for label, entry in entries.items() if entry))


def _plots(optimizer: OptimizerReport) -> Iterator[Html]:
    apart, ratios = {}, {}
    for kind in ("update", "gradient"):
        history = [(each.step, getattr(each, kind)) for each in optimizer.history]
        apart[f"{kind} noise"] = [(step, 1 - figures.noise_cosine) for step, figures in history]
        apart[kind] = [(step, 1 - figures.cosine) for step, figures in history]
        ratios[kind] = [(step, figures.norm_ratio) for step, figures in history]
    yield Html(plot("1 minus the cosine with float32 (lower is closer)", apart, base=10, floor=1e-9))  # type: ignore[arg-type]
    yield Html(plot("Norm, over float32's", ratios, base=2, floor=2**-16))  # type: ignore[arg-type]
    yield Html(plot("Loss scale", {"scale": optimizer.scales}, base=2, floor=2**-64))


def _optimizer(optimizer: OptimizerReport) -> Iterator[Html]:
    yield _tag("h3", optimizer.name)
    yield _tag("p", f"It skipped {optimizer.skipped} of {optimizer.steps} steps.")
    for label, names in text.misbehaving(optimizer):
        yield _tag("p", f"{label.capitalize()}: ", _tag("code", text.listing(names, 12)), class_="fault")
    legend = (_tag("b", "Gradients", class_="gradient"), " and ", _tag("b", "updates", class_="update"))
    yield _tag("p", *legend, ". Dashed lines are float32 with noise.", class_="faint")
    yield _tag("div", *_plots(optimizer), class_="plots")
    heads = ["first steps, the worst weights first", "gradient's cosine", "norm ratio", "noise cosine"]
    heads += ["update's cosine", "norm ratio", "noise cosine", "headroom, bits", "underflow"]
    rows = [[_tag("b", "all weights"), *_figures(optimizer.gradient), *_figures(optimizer.update), "", ""]]
    for weight in optimizer.weights:
        remark = _tag("span", "" if weight.has_signal else " (only rounding error in float32 too)", class_="faint")
        figures = [*_figures(weight.gradient), *_figures(weight.update), _bits(weight.headroom)]
        rows.append([Html(_tag("code", weight.name) + remark), *figures, f"{weight.underflow:.1%}"])
    yield from _long_table(heads, rows)


def _level(level: LevelReport, anchor: str) -> Iterator[Html]:
    yield _tag("h2", f"{level.name}: ", _outcome(level), id=anchor)
    yield _tag("p", _tag("code", level.command), class_="faint")
    for optimizer in level.optimizers:
        yield from _optimizer(optimizer)
    if level.state:
        yield _tag("h3", "What no optimizer owns")
        rows = [
            [_tag("code", each.name), each.tensors, "yes" if each.is_half else "no", *_figures(each.movement)]
            for each in level.state
        ]
        heads = ["movement, the worst first", "tensors", "stored in half", "cosine", "norm ratio", "noise cosine"]
        yield from _long_table(heads, rows)
    if level.activation_headroom:
        yield _tag("h3", "Activations")
        tightest = sorted(level.activation_headroom.items(), key=lambda pair: pair[1])
        rows = [[_tag("code", name), _bits(bits)] for name, bits in tightest]
        yield from _long_table(["first forward pass, the largest outputs first", "headroom, bits"], rows)


def _body(report: Report) -> Iterator[Html]:
    yield _tag("p", _tag("code", f"shim check {report.command}"), class_="faint")
    yield _tag("h1", report.verdict, class_=("safe", "fault", "unchecked")[report.status])
    yield from (_fault(level, fault) for level in report.levels for fault in level.faults)
    if report.output:
        yield from (_tag("p", "The script's last lines:"), _tag("pre", report.output))
    if report.fastest_safe_command:
        yield from (_tag("p", "The fastest safe command:"), _tag("pre", report.fastest_safe_command, class_="copy"))
    yield from (_tag("p", f"Note: {note}") for note in report.notes)
    if report.levels:
        rows: list[list[object]] = [["O0, float32", "", "", *_cost(report.float32)]]
        for place, level in enumerate(report.levels):
            link = _tag("a", level.name, href=f"#level-{place}")
            rows.append([link, _outcome(level), level.injected_overflow, *_cost(level.cost)])
        yield _table(["level", "verdict", "injected overflow", "ms a step", "peak memory, MiB"], rows)
    for place, level in enumerate(report.levels):
        yield from _level(level, f"level-{place}")


def render(report: Report) -> str:
    style = Html(resources.files("shim.check").joinpath("page.css").read_text(encoding="utf-8"))
    title = _tag("title", f"shim check {report.command}")
    return "\n".join([_HEAD, title, _tag("style", style), "<body>", *_body(report), "</body></html>\n"])
