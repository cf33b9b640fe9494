"""The command line, with real processes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from matrix.check import loop
from shim.check import check

WORKER = """
import subprocess
from collections import Iterable  # by a rule for old scripts
with open("workers", "a") as file:
    print(subprocess.Popen(["sleep", "600"]).pid, file=file)
"""


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


def test_a_script_that_never_ends_is_checked_and_leaves_no_process_or_file(tmp_path):
    loop.write(tmp_path, definitions=WORKER)
    words = [sys.executable, "-m", "shim", "check", "--levels=o4", "--steps=2", "--report=out/a b", "train.py"]
    path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(tmp_path)}
    done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert not list(tmp_path.glob("shim-*"))
    assert done.stdout.index("side effects") < done.stdout.index("run 1") < done.stdout.index("Safe at O4")
    report = json.loads((tmp_path / "out/a b/report.json").read_text())
    assert 0.99 < report["levels"][0]["optimizers"][0]["gradient"]["cosine"] < 1
    assert "Safe at O4" in (tmp_path / "out/a b/report.html").read_text()
    workers = (tmp_path / "workers").read_text().split()
    assert len(workers) >= 3 and not any(map(is_running, workers))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(levels="O1,02"), "not the number zero"),
        (dict(levels=["O0"]), "a level to compare with O0"),
        (dict(steps=0), "positive number"),
        (dict(timeout="soon"), "positive number"),
        (dict(command="missing.py --epochs 1"), "no file 'missing.py'"),
        (dict(command=[]), "name a script"),
    ],
)
def test_bad_arguments_are_refused_before_any_run(options, message):
    with pytest.raises(ValueError, match=message):
        check(**{"command": __file__, **options})
