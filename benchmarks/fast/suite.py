"""One script in every style: its step with and without clipping, its memory, and its time to get ready."""

from __future__ import annotations

import contextlib
import tempfile
from functools import partial

from ..measure import Row, interleave, summary
from ..suites import Settings
from .scripts import SCRIPTS
from .styles import PEER, STYLES
from .worker import Worker, sample, warm_up

#: Inductor is still compiling DARTS after 400 s, and "reduce-overhead" keeps a graph for every length of a batch.
_WITHOUT_PEER = ("padded", "darts", "unrolled")
MAX_NORMS = {"fast": 1.0, "fast-unclipped": None}


def styles_for(name: str) -> list[str]:
    return [style for style in STYLES if style != PEER or name not in _WITHOUT_PEER]


def race(name: str, settings: Settings, styles: list[str]) -> dict[str, dict[str, Row]]:
    """Rows by suite and title."""
    with tempfile.TemporaryDirectory() as caches, contextlib.ExitStack() as running:

        def start(style: str) -> Worker:
            worker = Worker(name, style, settings.device, settings.tiny, f"{caches}/{styles.index(style)}")
            return running.enter_context(contextlib.closing(worker))

        workers, warm_ups = {}, {}
        for style in styles:  # one at a time, so that none disturbs another's own measurements
            workers[style] = start(style)
            warm_ups[style] = workers[style].run(warm_up)
        rows: dict[str, Row] = {}
        for suite, max_norm in MAX_NORMS.items():
            setups = {style: partial(partial, worker.run, sample, max_norm) for style, worker in workers.items()}
            rows[suite] = interleave(setups, 1, settings.repeats or 5)
        rows |= costs(warm_ups, rows["fast"])
        if name == "bert":
            again = costs({styles[-1]: start(styles[-1]).run(warm_up)}, rows["fast"])["fast-preparation"]
            rows["fast-preparation"] |= {f"{style}, second run": cell for style, cell in again.items()}
    return {suite: {SCRIPTS[name][0]: row} for suite, row in rows.items()}


def costs(warm_ups: dict[str, dict[str, float]], times: Row) -> dict[str, Row]:
    """Preparation is what the warm-up took beyond that many steady steps."""
    preparation = {
        style: summary([found["seconds"] - found["steps"] * times[style]["median"] / 1e3])
        for style, found in warm_ups.items()
        if "median" in times[style]
    }
    memory = {style: summary([found["reserved MiB"]]) for style, found in warm_ups.items()}
    return {"fast-preparation": preparation, "fast-memory": memory}
