"""Draw saved results as bars of speed-up over torch.amp with a fused optimizer."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .fast.styles import EAGER, PEER
from .report import speed_ups

STOCK, FUSED = "torch.amp stock", "torch.amp fused"
PANELS = {  # suite: title, baseline
    "fast": ("Whole step, with --fast", EAGER),
    "span": ("End of backward to end of step", FUSED),
    "step": ("Whole step, without --fast", FUSED),
}
BARS = {  # contender: label, colour
    "float32": ("float32", "#e0e0e0"),
    STOCK: ("torch.amp, stock optimizer", "#c4c4c4"),
    EAGER: ("torch.amp, fused=True", "#8c8c8c"),
    FUSED: ("torch.amp, fused=True", "#8c8c8c"),
    f"{FUSED}, one thread": ("torch.amp, fused=True, backward on one thread", "#666666"),
    PEER: ("torch.amp, fused=True, torch.compile", "#404040"),
    "shim O1": ("shim O1, unedited script", "#9ecae1"),
    "shim O2": ("shim O2, unedited script", "#3182bd"),
    "shim O1 --fast": ("shim O1 --fast, unedited script", "#fdae6b"),
    "shim O2 --fast": ("shim O2 --fast, unedited script", "#e6550d"),
}


def draw_panel(axes: Axes, groups: dict[str, dict[str, float]]) -> dict[str, Any]:
    """Returns a bar for each label of the legend."""
    position, centres, legend = 0, [], {}
    for ratios in groups.values():
        shown = [name for name in BARS if name in ratios]
        centres.append(position + (len(shown) - 1) / 2)
        for name in shown:
            label, colour = BARS[name]
            legend[label] = axes.barh(position, ratios[name], 0.9, color=colour)
            axes.bar_label(legend[label], fmt="%.2f", padding=2, fontsize=8)
            position += 1
        position += 1
    axes.set_yticks(centres, list(groups))
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    return legend


def draw(results: dict[str, Any], path: Path) -> None:
    suites = results["suites"]
    panels = {title: speed_ups(suites[name], baseline) for name, (title, baseline) in PANELS.items() if name in suites}
    if not panels:
        raise ValueError("it has no times to draw. Run `python -m benchmarks --suites fast span` first.")
    figure, legend = Figure(figsize=(11, 6.5), layout="constrained"), {}
    for axes, (title, groups) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True):
        legend.update(draw_panel(axes, groups))
        axes.set(title=title, xlabel="speed-up over eager torch.amp")
    labels = list(dict.fromkeys(label for label, _ in BARS.values() if label in legend))
    handles = [legend[label] for label in labels]
    figure.legend(handles, labels, loc="outside lower center", ncols=3, frameon=False, fontsize=9)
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
