"""Faults that Apex's users reported, each as a script that trains through the public API."""

import pytest
import torch

from tests.faults.runs import TOLERANCE, Run, assert_near


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture(params=["O1", "O2", "O4", "O5"])
def level(request):
    return request.param


@pytest.fixture
def run(level, device):
    return Run(level, device)


@pytest.fixture
def like_float32(level, device):
    """Run `script(run)` in plain PyTorch, then through shim, and compare what it returns."""

    def compare(script, **options):
        expected = script(Run(None, device))
        assert expected is not None
        assert_near(script(Run(level, device, **options)), expected, TOLERANCE[level])

    return compare
