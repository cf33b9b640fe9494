"""Draw saved results as bars of speed-up over torch.amp with a fused optimizer."""

from __future__ import annotations

import argparse
import json
import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .report import BERT, DARTS, FUSED, GPT2, RESNET, STOCK, median

PANELS = {"span": "End of backward to end of step", "step": "Whole step"}
BARS = {  # contender: label, colour
    "float32": ("float32", "#d9d9d9"),
    STOCK: ("torch.amp, stock optimizer", "#a6a6a6"),
    FUSED: ("torch.amp, fused=True", "#595959"),
    "torch.amp fused, captured": ("torch.amp, fused=True, CUDA graph", "#1a1a1a"),
    "shim O1": ("shim O1, unedited script", "#9ecae1"),
    "shim O2": ("shim O2, unedited script", "#3182bd"),
    "shim O2, own clip": ("shim O2, amp.clip_grad_norm_", "#08519c"),
    "shim O2, captured": ("shim O2, amp.capture", "#e6550d"),
}


def speedups(suites: dict[str, Any], panel: str) -> dict[str, dict[str, float]]:
    """By workload and contender, each against the peer that it took turns with."""
    found: dict[str, dict[str, float]] = {}
    for suite in ("step", "captured") if panel == "step" else (panel,):
        for title, row in suites.get(suite, {}).items():
            for name in BARS:
                ratio = median(row, FUSED) / median(row, name)
                if title in (RESNET, BERT, GPT2, DARTS) and not math.isnan(ratio):
                    found.setdefault(title, {})[name] = ratio
    return found


def draw_panel(axes: Axes, groups: dict[str, dict[str, float]]) -> dict[str, Any]:
    """Returns a bar of each contender, for the legend."""
    position, centres, legend = 0, [], {}
    for ratios in groups.values():
        centres.append(position + (len(ratios) - 1) / 2)
        for name in filter(ratios.__contains__, BARS):
            legend[name] = axes.barh(position, ratios[name], 0.9, color=BARS[name][1])
            axes.bar_label(legend[name], fmt="%.2f", padding=2, fontsize=8)
            position += 1
        position += 1
    axes.set_yticks(centres, list(groups))
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    return legend


def draw(results: dict[str, Any], path: Path) -> None:
    panels = {title: groups for panel, title in PANELS.items() if (groups := speedups(results["suites"], panel))}
    if not panels:
        raise ValueError("it has no times to draw. Run `python -m benchmarks --suites span step` first.")
    figure, legend = Figure(figsize=(10, 5.5), layout="constrained"), {}
    for axes, (title, groups) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        legend.update(draw_panel(axes, groups))
        axes.set(title=title, xlabel="speed-up over torch.amp with fused=True")
    shown = [name for name in BARS if name in legend]
    labels = [BARS[name][0] for name in shown]
    figure.legend(
        [legend[name] for name in shown], labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9
    )
    machine = results["environment"]
    figure.suptitle(f"{'Smoke test: ' * results['smoke']}{machine['device']}, torch {machine['torch']}", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "shim"}):  # small, and the same every time
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.chart", description=__doc__)
    parser.add_argument("results", type=Path, help="the results.json of `python -m benchmarks`")
    parser.add_argument("chart", type=Path, help="the file to write, such as chart.svg")
    args = parser.parse_args(argv)
    try:
        draw(json.loads(args.results.read_text()), args.chart)
    except (OSError, ValueError, KeyError) as error:
        parser.error(f"cannot draw {args.results} as {args.chart}: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
