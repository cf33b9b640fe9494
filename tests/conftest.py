import contextlib
import warnings

import pytest
import torch

from shim.core import ledger

pytest.register_assert_rewrite("tests.faults.runs")


@pytest.fixture(params=["cpu", "cpu-as-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """A device. "cpu-as-gpu" leaves skipping to the kernels, as on a GPU, so that this path is tested without one."""
    if request.param == "cpu-as-gpu":
        monkeypatch.setattr(ledger, "free_to_read", lambda device: False)
    return request.param.partition("-")[0]


@pytest.fixture
def no_waiting():
    """A block in which any wait for the GPU is an error."""

    @contextlib.contextmanager
    def block():
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return block
