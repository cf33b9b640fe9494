import pytest
import torch

from shim.core import casts


@pytest.fixture
def on(device):
    """Float16 casts for the device under test."""
    casts.enable([device], torch.float16)


@pytest.fixture
def single(device):
    torch.manual_seed(0)
    return torch.empty(4, 4, device=device).uniform_(0.1, 0.9)


@pytest.fixture
def half(single):
    return single.flip(0).half()
