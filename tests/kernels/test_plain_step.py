"""A whole step on the plain path. Each value that the host reads from a GPU is a wait."""

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import shim as amp
from shim import kernels


class Reads(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function in (torch.Tensor.__bool__, torch.Tensor.item)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_step_after_a_clean_pass_reads_no_flag_and_an_overflow_is_still_obeyed(place, level, kind):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(place)
    optimizer = kind([{"params": [param]} for param in model.parameters()], 0.1)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8, verbosity=0)
    with kernels.use("plain"):
        for factor in (1, torch.inf, 1):
            before = model[0].weight.clone()
            optimizer.zero_grad()
            with amp.scale_loss(model(torch.randn(8, 4, device=place))[0].sum() * factor, optimizer) as loss:
                loss.backward()
            with Reads() as reads:
                optimizer.step()
            assert torch.equal(model[0].weight, before) == (factor != 1)
    assert reads.count == 0
    assert (amp.status(optimizer).steps_taken, amp.status(optimizer).steps_skipped) == (2, 1)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_clean_pass_does_not_hide_an_earlier_overflow(place, level):
    model = nn.Linear(4, 4).to(place)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8, verbosity=0)
    before = model.weight.clone()
    with kernels.use("plain"):
        for factor in (torch.inf, 1):
            with amp.scale_loss(model(torch.ones(4, device=place)).sum() * factor, optimizer) as loss:
                loss.backward()
        optimizer.step()
    assert torch.equal(model.weight, before)
    assert amp.status(optimizer).steps_skipped == 1
