"""A pytest plugin that ends a run with a grid of outcomes by axis, and says how to rerun each failure."""

import os
import platform
import shlex
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import torch

from matrix.harness.program import LEVELS

MATRIX = Path(__file__).parents[1]
OUTCOMES = ("passed", "failed", "skipped")
MOST_FAILURES_PRINTED = 20


def axes_of(item: pytest.Item) -> dict[str, str]:
    """A test's family, and what its parameters say of the other axes. A parameter may bring its own `axes`."""
    if MATRIX not in item.path.parents:
        return {}
    axes = {"family": item.path.relative_to(MATRIX).parts[0]}
    for name, value in (item.callspec.params if hasattr(item, "callspec") else {}).items():
        if isinstance(own := getattr(value, "axes", None), dict):
            axes.update(own)
        elif isinstance(value, str) and value in LEVELS:
            axes["level"] = value
        elif name in ("device", "backend"):
            axes["kernels" if name == "backend" else name] = value
    return {axis: str(value) for axis, value in axes.items()}


class Report:
    """Workers label their results. The process that gathers them counts, prints and writes the page."""

    def __init__(self, config: pytest.Config, page: Path) -> None:
        self.config, self.page = config, page
        self.results: dict[str, tuple[str, dict[str, str]]] = {}

    def rerun(self, nodeid: str) -> str:
        words = [sys.executable, "-m", "pytest", nodeid, "--report=reports/rerun"]
        if (rounds := self.config.getoption("--rounds")) != 1:
            words.append(f"--rounds={rounds}")
        if path := os.environ.get("PYTHONPATH"):
            words = ["env", f"PYTHONPATH={path}", *words]
        return shlex.join(words)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        report = yield
        if report.when == "call" or not report.passed:
            report.axes = axes_of(item)  # xdist carries a report's attributes along
        if report.failed and hasattr(report.longrepr, "addsection"):
            report.longrepr.addsection("rerun", self.rerun(item.nodeid))
        return report

    def pytest_runtest_logreport(self, report):
        if axes := getattr(report, "axes", None):
            self.results[report.nodeid] = report.outcome, axes
        elif report.failed and report.nodeid.startswith(f"{MATRIX.name}/"):  # a worker died
            self.results[report.nodeid] = "failed", {"family": report.nodeid.split("/")[1]}

    def pytest_collectreport(self, report):
        if report.failed:
            self.pytest_runtest_logreport(report)

    def pytest_terminal_summary(self, terminalreporter):
        if not self.results or hasattr(self.config, "workerinput"):
            return
        grid = self.grid()
        reruns = sorted(self.rerun(nodeid) for nodeid, (outcome, _) in self.results.items() if outcome == "failed")
        page = ["# Matrix", "", _machine(), "", *grid]
        if reruns:
            page += ["", "## Failures", "", "```sh", *reruns, "```"]
        self.page.parent.mkdir(parents=True, exist_ok=True)
        self.page.write_text("\n".join(page) + "\n")

        terminalreporter.section("matrix")
        for line in (*grid, *reruns[:MOST_FAILURES_PRINTED], f"This grid and every failure: {self.page}"):
            terminalreporter.line(line)

    def grid(self) -> list[str]:
        """A Markdown table, aligned so that it reads in a terminal too."""
        counts: dict[str, dict[str, Counter]] = defaultdict(lambda: defaultdict(Counter))
        for outcome, axes in self.results.values():
            for axis, value in {"all": "", **axes}.items():
                counts[axis][value][outcome] += 1
        first = [axis for axis in ("all", "family", "level", "device") if axis in counts]
        rows = [("axis", "value", *OUTCOMES)]
        for axis in (*first, *sorted(counts.keys() - set(first))):
            for value, count in sorted(counts[axis].items()):
                rows.append((axis, value, *(str(count[outcome]) for outcome in OUTCOMES)))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows.insert(1, tuple("-" * width for width in widths))
        return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in rows]


def _machine() -> str:
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"Python {platform.python_version()}, torch {torch.__version__}, {gpu}."
