"""The matrix's options, and its report."""

import pytest

from matrix.harness.program import LEVELS
from matrix.harness.report import Report, axes_of

collect_ignore = ["check", "downstream"]  # each has a nox session of its own: one is slow, the other needs packages


def pytest_addoption(parser):
    group = parser.getgroup("matrix")
    group.addoption("--opt-level", choices=LEVELS, help="run only the cases of one opt level")
    group.addoption(
        "--rounds", type=int, default=1, help="draws of the cross product and of call sequences (default 1)"
    )
    group.addoption("--report", default="reports/matrix", metavar="STEM", help="write STEM.md and STEM.xml")


@pytest.hookimpl(tryfirst=True)  # before the JUnit plugin reads its path
def pytest_configure(config):
    if (rounds := config.getoption("--rounds")) < 1:
        raise pytest.UsageError(f"--rounds={rounds} would run nothing. Pass 1 or more.")
    stem = config.rootpath / config.getoption("--report")
    if not config.option.collectonly:
        config.option.xmlpath = config.option.xmlpath or f"{stem}.xml"
    config.pluginmanager.register(Report(config, stem.with_name(f"{stem.name}.md")))


def pytest_collection_modifyitems(config, items):
    if level := config.getoption("--opt-level"):
        config.hook.pytest_deselected(items=[item for item in items if axes_of(item).get("level") != level])
        items[:] = [item for item in items if axes_of(item).get("level") == level]
