"""Edits of weights and masters before the first pass, when either may be made through `.data`."""

import pytest
import torch
from torch import nn

import shim as amp


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_an_edit_of_either_side_counts(device, order):
    model = nn.Linear(3, 1, bias=False).to(device)
    nn.init.constant_(model.weight, 1 / 3)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=1, verbosity=0)
    for side in order:
        edited = (model.weight, next(amp.master_params(optimizer)))[side]
        edited.data[0, side] = 5 + side
    with amp.scale_loss(model.weight.sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    want = torch.tensor([[5, 6, 1 / 3]], device=device)
    assert torch.equal(next(amp.master_params(optimizer)), want)
    assert torch.equal(model.weight, want.half())


def test_masters_can_be_moved_and_restored_before_the_first_pass(device):
    model = nn.Linear(3, 1, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    (master,) = amp.master_params(optimizer)
    centre = master.detach().clone()
    for value in (centre + 1, centre):
        master.data.copy_(value)
        amp.masters_to_weights(optimizer)
        assert torch.equal(master, value)
        assert torch.equal(model.weight, value.half())


@pytest.mark.parametrize("frozen_at_first", [False, True])
def test_freezing_does_not_undo_an_edit_of_the_master(device, frozen_at_first):
    model = nn.Linear(1, 1).to(device)
    model.weight.requires_grad_(not frozen_at_first)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=1, verbosity=0)
    with amp.scale_loss(model.bias.sum(), optimizer) as scaled:
        scaled.backward()
    master = next(amp.master_params(optimizer))
    model.weight.requires_grad_(frozen_at_first)
    master.data.fill_(7)
    amp.masters_to_weights(optimizer)
    assert (model.weight.item(), master.requires_grad) == (7, frozen_at_first)
