"""Compare shim with torch.amp and float32. Writes results.json and results.md, and profile.txt if asked for."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch

from . import report, suites
from .bandwidth import bandwidth
from .fast import suite as fast
from .fast.scripts import SCRIPTS
from .measure import Row, environment, recording_failure, release
from .profiles import profiles
from .workloads import TITLES, WHOLE_MODELS

#: The workloads of each suite, in running order. Captures come last, since one that fails can leave CUDA unusable.
SUITES = {
    "fast": tuple(SCRIPTS),
    "span": ("resnet", "bert", "gpt2", "darts", "tensors", "elements"),
    "bandwidth": ("gpt2",),
    "step": WHOLE_MODELS,
    "plain": ("cifar", "resnet", "bert"),
    "memory": WHOLE_MODELS,
    "kept": ("bert",),
    "profile-span": ("resnet", "bert", "gpt2", "darts"),
    "profile-step": WHOLE_MODELS,
    "captured": ("darts",),
}
MEASUREMENTS = {
    "span": suites.span,
    "bandwidth": bandwidth,
    "step": suites.step,
    "plain": suites.plain,
    "memory": suites.memory,
    "kept": suites.kept,
    "captured": suites.captured,
}
NAMES = {**{name: title for name, (title, _) in SCRIPTS.items()}, **TITLES}


def arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    usual = ["fast", *MEASUREMENTS]
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=usual, help="default: all but profiles")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES, help="default: all")
    parser.add_argument("--out", type=Path, default=Path("reports/benchmarks"), help="default: %(default)s")
    parser.add_argument("--repeats", type=int, help="samples of each time (default: 5 to 41, by workload)")
    parser.add_argument("--smoke", action="store_true", help="tiny models, to check that everything runs")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)
    args.jobs = [(suite, name) for suite in SUITES for name in SUITES[suite] if suite in args.suites]
    args.jobs = [(suite, name) for suite, name in args.jobs if name in args.workloads]
    if not args.jobs:
        offers = "; ".join(f"{suite} has {', '.join(SUITES[suite])}" for suite in args.suites)
        parser.error(f"no chosen suite has a chosen workload: {offers}")
    if args.repeats is not None and args.repeats < 1:
        parser.error(f"--repeats must be at least 1, not {args.repeats}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: torch finds no CUDA device")
    if args.device == "cpu" and not args.smoke:
        parser.error("the full-size benchmarks need a CUDA device. On a CPU, --smoke checks that they run")
    return args


def main(argv: list[str] | None = None) -> int:
    args = arguments(argv)
    settings = suites.Settings(args.device, args.smoke, args.repeats or (1 if args.smoke else None))
    results: dict[str, Any] = {"environment": environment(args.device), "smoke": args.smoke, "suites": {}}
    args.out.mkdir(parents=True, exist_ok=True)
    listing = ""
    for suite, name in args.jobs:
        start, rows = time.perf_counter(), results["suites"].setdefault(suite, {})
        failed: Row = {}
        with recording_failure(failed, "the workload"):
            if suite == "fast":
                for part, found in fast.race(name, settings, fast.styles_for(name)).items():
                    results["suites"].setdefault(part, {}).update(found)
            elif suite in MEASUREMENTS:
                rows.update(MEASUREMENTS[suite](name, settings))
            else:
                listing += profiles(name, settings, whole=suite == "profile-step") + "\n"
                (args.out / "profile.txt").write_text(listing)
            release(args.device)
        if failed:
            rows.setdefault(NAMES[name], {}).update(failed)
        (args.out / "results.json").write_text(json.dumps(results, indent=1))  # now: a later crash loses nothing
        (args.out / "results.md").write_text(report.markdown(results))
        print(f"{suite}, {name}: {time.perf_counter() - start:.1f} s", flush=True)
    print(f"\n{listing}{report.markdown(results)}\nSaved in {args.out}")
    return 1 if report.failures(results) else 0


if __name__ == "__main__":
    sys.exit(main())
