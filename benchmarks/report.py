"""Results as Markdown: each suite's table, then every target beside its measured ratio."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from .suites import ACCUMULATING, UNEDITED
from .workloads import TITLES, WHOLE_MODELS

HEADINGS = {
    "span": "End of backward to end of step (ms)",
    "bandwidth": "Kernel bandwidth (GB/s)",
    "step": "Whole step (ms)",
    "memory": "Peak memory (MiB)",
    "captured": "Whole step as a CUDA graph (ms)",
}
RESNET, BERT, GPT2, DARTS = (TITLES[name] for name in ("resnet", "bert", "gpt2", "darts"))
STOCK, FUSED = "torch.amp stock", "torch.amp fused"


@dataclass(frozen=True)
class Target:
    suite: str
    rows: tuple[str, ...]
    contenders: tuple[str, ...]
    peer: str
    goal: float  #: the least speed-up or share of bandwidth, or the greatest multiple of memory


TARGETS = (
    Target("span", (RESNET, BERT, GPT2, DARTS), UNEDITED, STOCK, 2.0),
    Target("span", (RESNET, DARTS), ("shim O2, own clip",), FUSED, 3.0),
    Target("span", (BERT, GPT2), ("shim O2, own clip",), FUSED, 1.5),
    Target("span", (RESNET, BERT), ("shim O2, own clip, Fused*",), FUSED, 1.0),
    Target("bandwidth", (GPT2,), ("Adam", "unscale"), "device copy", 0.9),
    Target("step", (RESNET, BERT, DARTS), ("shim O1",), FUSED, 1.0),
    Target("step", (BERT, DARTS), ("shim O2",), FUSED, 1.15),
    Target("step", (RESNET,), ("shim O2",), FUSED, 1.03),
    Target("captured", (DARTS,), ("shim O2, captured",), FUSED, 2.8),
    Target("memory", tuple(TITLES[n] + end for n in WHOLE_MODELS for end in ("", ACCUMULATING)), UNEDITED, FUSED, 1.05),
)


def median(row: dict[str, Any], contender: str) -> float:
    """NaN for a contender that failed or did not run."""
    return row.get(contender, {}).get("median", math.nan)


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    header = list(header)
    return "\n".join("| " + " | ".join(cells) + " |" for cells in (header, ["---"] * len(header), *rows))


def figure(cell: dict[str, Any] | None) -> str:
    if cell is None or "error" in cell:
        return "failed"
    if math.isnan(cell["median"]):
        return "not measured"
    digits = 2 if cell["median"] < 10 else 1 if cell["median"] < 100 else 0
    spread = f" ({cell['low']:.{digits}f}-{cell['high']:.{digits}f})" if len(cell["samples"]) > 1 else ""
    return f"{cell['median']:.{digits}f}{spread}"


def suite_table(rows: dict[str, Any]) -> str:
    contenders = list(dict.fromkeys(name for row in rows.values() for name in row))
    cells = ([title, *(figure(row.get(name)) for name in contenders)] for title, row in rows.items())
    return table(["", *contenders], cells)


def verdicts(suites: dict[str, Any]) -> list[list[str]]:
    found = []
    for target in TARGETS:
        rows, ceiling = suites.get(target.suite, {}), target.suite == "memory"
        for title in filter(rows.__contains__, target.rows):
            for contender in target.contenders:
                ours, peer = median(rows[title], contender), median(rows[title], target.peer)
                ratio = ours / peer if target.suite in ("bandwidth", "memory") else peer / ours
                met = ratio <= target.goal if ceiling else ratio >= target.goal
                outcome = ["not measured", ""] if math.isnan(ratio) else [f"{ratio:.3f}x", "met" if met else "missed"]
                goal = f"at {'most' if ceiling else 'least'} {target.goal}x"
                found.append([target.suite, title, contender, target.peer, goal, *outcome])
    return found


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
    for suite, rows in results["suites"].items():
        if suite in HEADINGS:
            parts += [f"## {HEADINGS[suite]}", suite_table(rows)]
    header = ["suite", "workload", "contender", "against", "target", "measured", ""]
    parts += ["## Targets", table(header, verdicts(results["suites"]))]
    if failed := failures(results):
        parts += ["## Failures", "\n".join(f"- {line}" for line in failed)]
    return "\n\n".join(parts) + "\n"
