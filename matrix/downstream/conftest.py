import multiprocessing
import sys
from functools import partial

import pytest
import torch

# Raised by the old packages' own code. Any other warning is still an error.
THEIR_WARNINGS = [
    r"ignore:.*invalid escape sequence",
    r"ignore:distutils Version classes are deprecated:DeprecationWarning",
    r"ignore:Converting a tensor with requires_grad=True to a scalar:UserWarning:catalyst",
    r"ignore:`ModuleAvailableCache` is a special case:DeprecationWarning",
    r"ignore:.*pkg_resources",
    r"ignore:`torch.jit.(script|interface)` is deprecated",
    r"ignore:The dataloader.*does not have many workers",
    r"ignore:GPU available but not used",
]


def pytest_configure(config):
    for rule in THEIR_WARNINGS:
        config.addinivalue_line("filterwarnings", rule)


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture
def quick_ranks(monkeypatch):
    """Catalyst's ranks fork from a server that has done the imports, which saves seconds a run."""
    multiprocessing.set_forkserver_preload(["torch._dynamo", "shim", "catalyst.dl"])
    start = partial(torch.multiprocessing.start_processes, start_method="forkserver")
    monkeypatch.setattr(torch.multiprocessing, "spawn", start)


@pytest.fixture
def fresh_accelerate():
    """accelerate keeps its device and precision for the whole process."""
    yield
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
