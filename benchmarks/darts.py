"""DARTS: how architecture gradients agree with float32's at each level, and the cost of many throw-away models."""

from __future__ import annotations

import argparse
import gc
import json
import resource
import statistics
import sys
from pathlib import Path
from typing import Any

import torch

import shim as amp
from examples.darts.search import ARCHITECTURE
from matrix.darts import scenario
from matrix.darts.oracle import Reference, reference

from .contenders import casts_off
from .measure import environment, now, release
from .report import table


def agreement(start: Reference, level: str, form: str) -> dict[str, Any]:
    search = scenario.resume(start, level, form)
    found: dict[str, Any] = {"level": level, "architecture weights": form}
    for order, name in ((1, "first order"), (2, "second order")):
        gradient = scenario.architecture_gradient(search, start, order)
        found[name] = round(scenario.cosine(gradient, start.gradients[order]), 5)
    casts_off()
    print(*found.values(), file=sys.stderr, flush=True)  # progress
    return {**found, "loss scale": amp.status(search.adam, ARCHITECTURE).loss_scale}


def series(start: Reference, device: str, models: int) -> list[dict[str, Any]]:
    """A second-order search at O2, with one throw-away model a batch, in five stretches."""
    search, rows, stretch = scenario.resume(start, "O2", "plain"), [], models // 5
    for index in range(5):
        times = []
        for _ in range(stretch):
            began = now(device)
            search.second_order_step(start.train, start.validation)
            search.weight_step(*start.train)
            times.append(now(device) - began)
        release(device)
        rows.append(
            {
                "models": (index + 1) * stretch,
                "median ms a batch": round(statistics.median(times), 2),
                "Python objects": len(gc.get_objects()),
                "peak resident MiB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
                **({"GPU bytes": torch.cuda.memory_allocated()} if device == "cuda" else {}),
            }
        )
    return rows


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.darts", description=__doc__)
    parser.add_argument("--levels", nargs="+", choices=scenario.LEVELS, default=scenario.LEVELS[1:])
    parser.add_argument("--forms", nargs="+", choices=scenario.FORMS, default=scenario.FORMS)
    parser.add_argument("--models", type=int, default=500, help="throw-away models (default: %(default)s)")
    parser.add_argument("--smoke", action="store_true", help="take the cosines on a tiny network, not on PC-DARTS")
    parser.add_argument("--out", type=Path, default=Path("reports/benchmarks"), help="where darts.json goes")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    if args.models < 5 or args.models % 5:
        parser.error(f"--models must be a positive multiple of 5, not {args.models}")
    args.out.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {"environment": environment(args.device), "smoke": args.smoke}
    print(*(f"{name}: {text}" for name, text in results["environment"].items()), sep="\n")

    def publish(name: str, heading: str, rows: list[dict[str, Any]]) -> None:
        results[name] = rows
        (args.out / "darts.json").write_text(json.dumps(results, indent=1))
        print(f"\n## {heading}\n\n{table(rows[0], (map(str, row.values()) for row in rows))}", flush=True)

    tiny = reference(scenario.TINY, args.device, size=8, batch=16, steps=1)
    publish("series", "Throw-away models of a tiny network", series(tiny, args.device, args.models))
    start = tiny if args.smoke else scenario.full_size(args.device)
    rows = [agreement(start, level, form) for level in args.levels for form in args.forms]
    publish("cosines", "Cosine of the architecture gradient with float32's", rows)


if __name__ == "__main__":
    main()
