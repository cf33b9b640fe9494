import contextlib
import gc
import warnings

import pytest
import torch
import torch.distributed as dist

from shim.core.scaling import skips

pytest.register_assert_rewrite("tests.faults.runs")


@pytest.fixture(params=["cpu", "cpu-as-gpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def place(request, monkeypatch):
    """A device. "cpu-as-gpu" leaves skipping to the kernels, as on a GPU, so that this path is tested without one."""
    if request.param == "cpu-as-gpu":
        monkeypatch.setattr(skips, "host_can_read", lambda device: False)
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


@pytest.fixture
def one_rank(monkeypatch):
    """A process group in this process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    # DDP's reducer must go first. As the group's last owner, it would hold the GIL while it waits for gloo's threads,
    # which may need the GIL to drop a tensor.
    gc.collect()
    dist.destroy_process_group()
