"""Fails when torch's guards stop seeing a change on which the plain path's safety rests."""

import weakref

import pytest
import torch

from shim.torch_private import foreach

CHANGES = {
    "missing": lambda tensor: None,
    "dtype": torch.Tensor.half,
    "shape": lambda tensor: tensor[:2],
    "dimensions": lambda tensor: tensor[None],
    "strides": torch.Tensor.t,
    "device": lambda tensor: tensor.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "negated": torch._neg_view,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_matcher_sees_all_but_the_values(device, change):
    first, second = (torch.ones(3, 3, device=device) for _ in range(2))
    matches = foreach.matcher([first, second])
    assert matches(first * 2, second * 2)
    assert not matches(first, CHANGES[change](second))


def test_a_matcher_keeps_no_tensor():
    tensor = torch.ones(2)
    matches, reference = foreach.matcher([tensor]), weakref.ref(tensor)
    del tensor
    assert reference() is None and matches(torch.ones(2))
