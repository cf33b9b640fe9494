import collections
import gc

import pytest
import torch

from shim.graphs import budget, capture, gpu, model
from tests.graphs.stand_in import CpuAsGpu


@pytest.fixture
def engine(device, monkeypatch, tmp_path):
    """The device's engine, with a clock by which each way is faster than the one before, and a count of its work."""
    if model.RELEASE < model.OLDEST_TORCH:
        pytest.skip("models stay eager on this torch")
    monkeypatch.setenv("SHIM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    found = CpuAsGpu() if device == "cpu" else gpu.Gpu(torch.device("cuda", 0))
    monkeypatch.setattr(gpu, "of", lambda place: found if place.type == device else None)
    found.clock, found.pace, found.counts = 1e-4, 0.98, collections.Counter()

    def seconds(work):
        found.clock *= found.pace
        return found.clock

    found.seconds, found.is_busy = seconds, lambda: False
    for name in ("__init__", "forward", "backward"):
        monkeypatch.setattr(capture.Capture, name, counted(getattr(capture.Capture, name), name, found.counts))
    yield found
    model._tracers.clear()
    torch.compiler.reset()
    gc.collect(1)


def counted(method, name, counts):
    def count(*args):
        counts[name] += 1
        return method(*args)

    return count


@pytest.fixture
def generous(monkeypatch):
    """A run so long that every trace pays."""
    monkeypatch.setattr(budget.Budget, "allows", lambda self, advance=0: True)
