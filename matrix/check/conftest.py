import pytest

from matrix.check import warm
from shim.check import processes


@pytest.fixture(autouse=True)
def _warm_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(processes, "spawn", warm.Forked)
    monkeypatch.chdir(tmp_path)


def pytest_generate_tests(metafunc):
    """`--rounds` is the number of seeds. A test may ask for several in each round."""
    if "seed" in metafunc.fixturenames:
        each = getattr(metafunc.module, "SEEDS_IN_A_ROUND", 1)
        metafunc.parametrize("seed", range(each * metafunc.config.getoption("--rounds")))
