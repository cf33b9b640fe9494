import pytest

from matrix.harness.program import LEVELS
from matrix.sequences.machine import explore


@pytest.mark.parametrize("level", LEVELS)
def test_any_sequence_of_calls(level, device, pytestconfig):
    # Shrinking replays a failure hundreds of times, which is slow on a GPU that many workers share.
    explore(level, device, examples=50 + 25 * pytestconfig.getoption("--rounds"), shrink=device == "cpu")
