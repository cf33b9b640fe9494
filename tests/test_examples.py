"""The examples run as scripts, the way a user starts them."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from examples.darts.data import batches, halves
from examples.darts.network import OPERATIONS, Space

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run(script, options):
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [script, *options.split()])
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_digits_is_as_accurate_in_mixed_precision(run, device):
    output = run("digits.py", "" if device == "cuda" else "--device cpu --epochs 6")
    rows = re.findall(r"^(O\d) +([\d.]+)% +[\d.]+ +(\d+)$", output, re.MULTILINE)
    assert [level for level, _, _ in rows] == ["O0", "O1", "O2"]
    accuracies = [float(accuracy) for _, accuracy, _ in rows]
    assert min(accuracies) >= 97
    assert max(accuracies) - min(accuracies) <= 1
    assert all(int(skipped) <= (0 if level == "O0" else 8) for level, _, skipped in rows)


@pytest.mark.parametrize("options", ["", "--unrolled --registered --opt-level O1"], ids=["first_order", "unrolled"])
def test_darts_search_learns_and_prints_a_genotype(run, device, options):
    output = run(
        "darts_search.py", f"--device {device} --epochs 2 --cells 2 --nodes 1 --channels 4 --batch 128 {options}"
    )
    first, second = map(float, re.findall(r"training loss ([\d.]+)", output))
    assert second < first
    edges = re.findall(r"node 2 = (\w+)\(node 0\) \+ (\w+)\(node 1\)", output)
    assert len(edges) == 2
    assert {operation for node in edges for operation in node} <= set(OPERATIONS)


@pytest.mark.parametrize("script", ["digits.py", "darts_search.py"])
@pytest.mark.parametrize("options", ["--epochs 0", "--opt-level 01"])
def test_bad_options_are_named(run, capsys, script, options):
    with pytest.raises(SystemExit):
        run(script, options)
    assert options.split()[1] in capsys.readouterr().err.splitlines()[-1]


def test_impossible_sizes_are_refused():
    with pytest.raises(ValueError, match="multiple of partial=4"):
        Space(channels=6)
    with pytest.raises(ValueError, match="at least 2 cells"):
        Space(cells=1)
    with pytest.raises(ValueError, match="from 2 to 898"):
        batches(halves(8, "cpu")[0], 1000, seed=0)


def test_the_script_of_2019_trains_under_shim_run():
    command = [sys.executable, "-m", "shim", "run", EXAMPLES / "apex_2019.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=EXAMPLES.parent)
    assert float(re.search(r"top-3 accuracy ([\d.]+)%", done.stdout)[1]) > 90
    assert "numpy.float" in done.stderr
