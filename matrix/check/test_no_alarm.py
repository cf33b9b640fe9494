"""Scripts that train correctly are safe, whatever weights and batches they happen to get."""

from pathlib import Path

import pytest

from shim.check import check

SEEDS_IN_A_ROUND = 20
SCRIPTS, EXAMPLES = Path(__file__).parent / "scripts", Path(__file__).parents[2] / "examples"
DARTS = [SCRIPTS / "unseeded.py", EXAMPLES / "darts_search.py", "--cells=2", "--batch=16", "--no-capture"]
#: Each takes the device as its last word, but for Catalyst's.
COMMANDS = {
    "digits": [SCRIPTS / "unseeded.py", EXAMPLES / "digits.py", "--device"],
    "catalyst": [SCRIPTS / "unseeded.py", EXAMPLES / "catalyst_gan.py"],
    "gan": [SCRIPTS / "gan.py"],
    "transformer": [SCRIPTS / "transformer.py"],
    "darts": [*DARTS, "--nodes=2", "--device"],
    "unrolled-darts": [*DARTS, "--nodes=1", "--unrolled", "--device"],
}


def command(name, device):
    return [*COMMANDS[name], *(["--cpu"] * (device == "cpu") if name == "catalyst" else [device])]


@pytest.mark.parametrize("name", COMMANDS)
def test_no_false_alarm(name, device, seed):
    report = check(command(name, device), seed=seed)
    assert [bool(level.faults) for level in report.levels] == [False, False], str(report)
