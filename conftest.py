"""Fixtures and hardware marks shared by tests/ and matrix/."""

import gc

import pytest
import torch

torch.set_num_threads(1)  # xdist supplies the parallelism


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
    yield
    from shim.core import session

    session.reset()
