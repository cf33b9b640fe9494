"""Results as Markdown: a table for each suite, and those that follow from them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable
from typing import Any

from .fast.styles import EAGER, PEER

Rows = dict[str, dict[str, Any]]  #: by title and contender

HEADINGS = {
    "fast": "Whole step of a script (ms)",
    "fast-unclipped": "The same with no clipping (ms)",
    "speed-ups": "Speed-up of that step",
    "payback": "Preparation, and the steps that repay it",
    "fast-memory": "Reserved memory (MiB)",
    "span": "End of backward to end of step (ms)",
    "bandwidth": "Kernel bandwidth (GB/s)",
    "step": "Whole step (ms)",
    "plain": "Whole step on the plain path (ms)",
    "kept": "Whole step with parts kept in float32 (ms)",
    "memory": "Peak memory (MiB)",
    "captured": "Whole step as a CUDA graph (ms)",
}


def median(row: dict[str, Any], contender: str) -> float:
    """NaN for a contender that failed or did not run."""
    return row.get(contender, {}).get("median", math.nan)


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows))


def figure(cell: dict[str, Any]) -> str:
    if "error" in cell:
        return "failed"
    if math.isnan(cell["median"]):
        return "not measured"
    digits = 2 if cell["median"] < 10 else 1 if cell["median"] < 100 else 0
    spread = f" ({cell['low']:.{digits}f}-{cell['high']:.{digits}f})" if len(cell["samples"]) > 1 else ""
    return f"{cell['median']:.{digits}f}{spread}"


def suite_table(rows: Rows, text: Callable[[Any], str] = figure) -> str:
    contenders = list(dict.fromkeys(name for row in rows.values() for name in row))
    cells = ([title, *(text(row[name]) if name in row else "" for name in contenders)] for title, row in rows.items())
    return table(["", *contenders], cells)


def speed_ups(rows: Rows, baseline: str) -> Rows:
    found = {title: {name: median(row, baseline) / median(row, name) for name in row} for title, row in rows.items()}
    return {title: {name: x for name, x in row.items() if not math.isnan(x)} for title, row in found.items()}


def _speed_up_table(rows: Rows) -> str:
    over_eager, over_peer = speed_ups(rows, EAGER), speed_ups(rows, PEER)
    found: Rows = {}
    for title in rows:
        ours = [name for name in over_eager[title] if name.endswith("--fast")]
        found[title] = {f"{name} over eager": over_eager[title][name] for name in ours}
        found[title] |= {f"{name} over compiled": over_peer[title][name] for name in ours if over_peer[title]}
    if len(compared := [found[title] for title in rows if over_peer[title]]) > 1:
        everywhere = [name for name in compared[0] if all(name in row for row in compared)]
        means = {name: statistics.geometric_mean(row[name] for row in compared) for name in everywhere}
        found[f"Geometric mean of the {len(compared)} with a compiled peer"] = means
    return suite_table(found, "{:.2f}".format)


def _payback_table(times: Rows, preparation: Rows) -> str:
    """Against eager torch.amp, which also takes a while over its first steps."""

    def payback(title: str, name: str) -> str:
        seconds = median(preparation[title], name)
        gain = (median(times[title], EAGER) - median(times[title], name)) / 1e3
        steps = max(seconds - median(preparation[title], EAGER), 0) / gain if gain > 0 else math.nan
        return f"{seconds:.0f} s" + ("" if math.isnan(steps) else f", {steps:,.0f} steps")

    prepared = {title: [n for n in row if n in (EAGER, PEER) or "--fast" in n] for title, row in preparation.items()}
    return suite_table({title: {n: payback(title, n) for n in names} for title, names in prepared.items()}, str)


def tables(suites: dict[str, Rows]) -> dict[str, str]:
    found = {suite: suite_table(rows) for suite, rows in suites.items()}
    if "fast-preparation" in suites:
        found["speed-ups"] = _speed_up_table(suites["fast"])
        found["payback"] = _payback_table(suites["fast"], suites["fast-preparation"])
    return {name: found[name] for name in HEADINGS if name in found}


def failures(results: dict[str, Any]) -> list[str]:
    return [
        f"{suite}, {title}, {contender}: {cell['error'].splitlines()[0]}"
        for suite, rows in results["suites"].items()
        for title, row in rows.items()
        for contender, cell in row.items()
        if "error" in cell
    ]


def markdown(results: dict[str, Any]) -> str:
    parts = ["# Benchmarks", "Medians, with the quartiles in brackets."]
    if results["smoke"]:
        parts.append("**A smoke test on tiny models: these figures mean nothing.**")
    parts.append("\n".join(f"- {name}: {' '.join(text.split())}" for name, text in results["environment"].items()))
    for name, text in tables(results["suites"]).items():
        parts += [f"## {HEADINGS[name]}", text]
    if failed := failures(results):
        parts += ["## Failures", "\n".join(f"- {line}" for line in failed)]
    return "\n\n".join(parts) + "\n"
