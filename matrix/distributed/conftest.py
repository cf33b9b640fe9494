"""Every case runs on ranks that its pytest process starts once. No case runs twice under xdist."""

import contextlib
import functools
from dataclasses import dataclass

import pytest

from matrix.distributed.launch import Ranks


@dataclass(frozen=True)
class Cluster:
    device: str
    backend: str
    size: int

    @property
    def axes(self):
        return {"device": self.device}


@pytest.fixture(
    params=[
        pytest.param(Cluster("cpu", "gloo", 2), id="cpu-gloo2"),
        pytest.param(Cluster("cuda", "nccl", 1), id="cuda-nccl1", marks=pytest.mark.gpu),
        pytest.param(Cluster("cuda", "gloo", 2), id="cuda-gloo2", marks=pytest.mark.gpu),
    ]
)
def cluster(request):
    return request.param


@pytest.fixture(scope="session")
def ranks_for():
    with contextlib.ExitStack() as stack:
        yield functools.cache(lambda size, backend: stack.enter_context(Ranks(size, backend)))


@pytest.fixture
def on_ranks(cluster, ranks_for):
    """`on_ranks(function, *args)` gives each rank's result of `function(device, *args)`."""
    return lambda function, *args: ranks_for(cluster.size, cluster.backend).run(function, cluster.device, *args)
