"""A real run under xdist, of three cases that a plugin makes pass, fail and skip."""

import os
import shlex
import subprocess
import sys
from xml.etree import ElementTree

from matrix.cross.cases import apex_cases
from matrix.harness.report import MATRIX

PLUGIN = """
import pytest

@pytest.fixture(autouse=True)
def rigged(case, monkeypatch):
    if case.level == "O2":
        monkeypatch.setattr("shim.state_dict", dict)
    if case.level == "O3":
        pytest.skip("on purpose")
"""


def test_a_run_ends_with_a_grid_two_files_and_a_command_that_reruns_the_failure(tmp_path):
    (tmp_path / "rigging.py").write_text(PLUGIN)
    environment = {**os.environ, "PYTEST_PLUGINS": "rigging", "PYTHONPATH": str(tmp_path), "PYTEST_ADDOPTS": ""}

    def run(*command):
        done = subprocess.run(command, cwd=MATRIX.parent, env=environment, capture_output=True, text=True)
        assert done.returncode == 1, done.stdout + done.stderr
        return done.stdout

    case_at = {case.level: case for case in apex_cases()}
    nodes = [f"matrix/cross/test_cross.py::test_case[{case_at[level].id}-cpu]" for level in ("O1", "O2", "O3")]
    output = run(sys.executable, "-m", "pytest", "-n", "1", *nodes, f"--report={tmp_path}/run")
    page = (tmp_path / "run.md").read_text()

    for text in (output, page):
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
        assert ["axis", "value", "passed", "failed", "skipped"] in rows
        assert ["family", "cross", "1", "1", "1"] in rows
        assert ["level", "O1", "1", "0", "0"] in rows
        assert ["level", "O2", "0", "1", "0"] in rows
        assert ["level", "O3", "0", "0", "1"] in rows
        assert ["zeroing", "zero_optimizer", "1", "1", "1"] in rows
    totals = ElementTree.parse(tmp_path / "run.xml").find("testsuite").attrib
    assert (totals["tests"], totals["failures"], totals["skipped"]) == ("3", "1", "1")

    [command] = [line for line in page.splitlines() if "-m pytest" in line]
    assert command in output
    again = run(*shlex.split(command), f"--report={tmp_path}/again")
    assert f"FAILED {nodes[1]}" in again
    assert " 1 failed in " in again.splitlines()[-1]
