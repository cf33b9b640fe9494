"""Fixtures and hardware marks shared by tests/ and matrix/."""

import gc

import pytest
import torch

torch.set_num_threads(1)  # xdist supplies the parallelism

# torch 2.16 dropped these names. `shim run` puts them back, so scripted and traced models still reach shim.
vars(torch.jit).setdefault("script", torch.jit._script.script)
vars(torch.jit).setdefault("trace", torch.jit._trace.trace)


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, instead of skipping, when there is no GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("--require-gpu: torch finds no CUDA device. Run this on a machine with a GPU.")


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        skip = pytest.mark.skip(reason="needs a CUDA device")
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(skip)


def pytest_runtest_setup(item):
    from shim.torch_private import RELEASE

    for mark in item.iter_markers("needs_torch"):
        if mark.args > RELEASE:
            pytest.skip("needs torch {}.{}".format(*mark.args))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk torch and thousands of cases


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["extension", "plain"])
def backend(request):
    from shim import kernels

    with kernels.use(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def _fresh_process_state():
    torch.manual_seed(0)  # or a test's weights would depend on which tests ran before it
    yield
    from shim.core.loop import restore

    restore.reset()
