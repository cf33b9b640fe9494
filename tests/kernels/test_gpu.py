"""What only a GPU shows: streams, several devices in a call, and sizes past 32 bits."""

import os
import subprocess
import sys

import pytest
import torch

from shim import kernels

pytestmark = pytest.mark.gpu


def test_kernels_run_on_the_current_stream(backend, reader):
    source, target = torch.zeros(1 << 20, device="cuda"), torch.zeros(1 << 20, device="cuda")
    busy = torch.ones(4096, 4096, device="cuda")
    kernels.copy([source], [target])  # the first launch loads the kernel, and may wait for the device
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            busy @ busy
        source.fill_(7)
        kernels.copy([source], [target])  # on another stream this would overtake the fill
    torch.cuda.synchronize()
    assert target.unique().tolist() == [7]


@pytest.mark.parametrize("devices", [("cuda", "cpu", "cuda"), ("cpu", "cuda", "cpu")], ids="-".join)
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_each_tensor_is_served_on_its_own_device(backend, devices, home):
    grads = [torch.full((4,), value, device=d) for value, d in zip((2.0, torch.inf, 6.0), devices, strict=True)]
    flag = torch.zeros(1, dtype=torch.int32, device=home)
    norms = kernels.unscale(grads, None, grads, torch.tensor(2.0, device=home), flag, norms=True)
    assert [grad[0].item() for grad in grads] == [1, torch.inf, 3]
    assert norms.tolist() == [4, torch.inf, 36]
    assert flag == 1


def test_more_than_2_to_the_31_elements():
    """Needs 36 GB."""
    size, period = 2**31 + 8197, 251
    pattern = torch.linspace(-4, 4, period, device="cuda").half()

    def tiled(values):
        return values.repeat(size // period + 1)[:size]

    def assert_tiled(tensor, exact, rtol):
        whole = size // period * period
        for found in (*tensor[:whole].view(-1, period).aminmax(dim=0), tensor[whole:]):
            torch.testing.assert_close(found.double(), exact[: len(found)], rtol=rtol, atol=1e-7)

    with kernels.use("extension"):
        halves, weights = tiled(pattern), torch.empty(size, device="cuda")
        flag, scale = torch.zeros(1, dtype=torch.int32, device="cuda"), torch.tensor(2.0, device="cuda")
        norms = kernels.unscale([halves], None, [weights], scale, flag, norms=True)
        g, w = pattern.double(), pattern.double() / 2
        assert_tiled(weights, w, 0)
        exact = w.square().sum() * (size // period) + w[: size % period].square().sum()
        torch.testing.assert_close(norms[0].double(), exact, rtol=1e-5, atol=0)
        assert not flag

        means, variances, copies = torch.zeros_like(weights), torch.zeros_like(weights), torch.empty_like(halves)
        settings = kernels.AdamSettings(0.125, 0.1, 0.001, 1e-8, 0, True, step=1)
        kernels.adam([halves], [weights], [means], [variances], [copies], None, settings)
        w = w - 0.125 * g / (g.abs() + 1e-8)
        assert_tiled(weights, w, 4e-6)
        assert_tiled(variances, 0.001 * g * g, 4e-6)
        assert_tiled(copies, w, 1e-3)

        kernels.sgd([halves], [weights], [means], [copies], None, kernels.SgdSettings(1, 0.5, 0, 0, False, False))
        assert_tiled(weights, w - (0.05 * g + g), 4e-6)

        halves[-1] = torch.inf
        kernels.unscale([halves], None, [weights], scale, flag)
        assert flag == 1
    del halves, weights, means, variances, copies
    torch.cuda.empty_cache()


def test_a_kernel_can_be_compiled_and_loaded_in_the_middle_of_a_capture(tmp_path):
    script = """
import torch
from shim import kernels
counters, graph = [torch.zeros((), device="cuda") for _ in range(300)], torch.cuda.CUDAGraph()
with kernels.use("extension"), torch.cuda.graph(graph):
    kernels.count(counters)
for _ in range(3):
    graph.replay()
assert torch.stack(counters).unique().tolist() == [3]
"""
    environment = {**os.environ, "SHIM_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "compiling its GPU kernels" in done.stderr
