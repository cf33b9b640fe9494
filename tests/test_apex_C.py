import pytest
import torch

from shim.apex_C import flatten, unflatten


def test_round_trip_in_logical_order(device):
    grid = torch.arange(6.0, device=device).view(2, 3)
    tensors = [grid.t(), grid[:0], grid[1, 1], grid[:, 0]]
    flat = flatten(tensors)
    assert flat.tolist() == [0, 3, 1, 4, 2, 5, 4, 0, 3]
    torch.testing.assert_close(unflatten(flat, tensors), tensors, rtol=0, atol=0)


def test_unflatten_gives_views_and_ignores_padding():
    flat = torch.zeros(5)
    unflatten(flat, [torch.empty(1), torch.empty(1, 2)])[1].fill_(1)
    assert flat.tolist() == [0, 1, 1, 0, 0]


def test_a_short_buffer_is_refused():
    with pytest.raises(ValueError, match=r"at least 3 elements, not shape \(2,\)"):
        unflatten(torch.zeros(2), [torch.zeros(3)])
