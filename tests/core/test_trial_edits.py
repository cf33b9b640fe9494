"""Weights that are edited between a pass and its step, while the script looks at the masters."""

import pytest
import torch
from torch import nn

import shim as amp


def in_place(weight, value):
    with torch.no_grad():
        weight.copy_(value)


def by_swapping(weight, value):
    weight.data = value


def through_data(weight, value):
    weight.data.copy_(value)


def after_a_pass(device):
    """Each step takes 1e-4 off weights near 1, which float16 alone would lose."""
    model = nn.Linear(2, 1, bias=False).to(device)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=1, verbosity=0)
    for _ in range(12):
        with amp.scale_loss(model.weight.sum(), optimizer) as scaled:
            scaled.backward()
        yield model.weight, optimizer


@pytest.mark.parametrize("looks", [0, 1, 2])
@pytest.mark.parametrize("perturb", [in_place, by_swapping])
@pytest.mark.parametrize("restore", [in_place, by_swapping, through_data])
def test_a_perturbation_that_is_taken_back_costs_the_masters_no_digit(device, looks, perturb, restore):
    for weight, optimizer in after_a_pass(device):
        before = weight.detach().clone()
        for look in range(max(looks, 1)):
            perturb(weight, before + 0.25 * (look + 1))
            if looks:
                assert torch.equal(next(amp.master_params(optimizer)), weight.float())
        restore(weight, before)
        optimizer.step()
    assert next(amp.master_params(optimizer)).tolist() == [pytest.approx([1 - 12e-4] * 2, abs=1e-6)]


def test_edits_that_stay_count_on_either_side(device):
    weight, optimizer = next(after_a_pass(device))
    in_place(weight[0, 0], torch.tensor(3.0))
    (master,) = amp.master_params(optimizer)
    in_place(master[0, 1], torch.tensor(5.0))
    optimizer.step()
    assert master.tolist() == [pytest.approx([3 - 1e-4, 5 - 1e-4], abs=1e-6)]


def test_the_gradients_may_be_zeroed_before_the_look(device):
    for weight, optimizer in after_a_pass(device):
        before = weight.detach().clone()
        in_place(weight, before + 0.25)
        optimizer.zero_grad()
        (master,) = amp.master_params(optimizer)
        with amp.scale_loss(weight.sum(), optimizer) as scaled:
            scaled.backward()
        in_place(weight, before)
        optimizer.step()
    assert master.tolist() == [pytest.approx([1 - 12e-4] * 2, abs=1e-6)]


def test_a_checkpoint_outranks_the_value_before_the_edit(device):
    model = nn.Linear(1, 1, bias=False).to(device)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), 0)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=1, verbosity=0)
    with amp.scale_loss(model.weight.sum(), optimizer) as scaled:
        scaled.backward()
    in_place(model.weight, torch.tensor(2.0))
    (master,) = amp.master_params(optimizer)
    model.load_state_dict({"weight": torch.tensor([[1.0003]])})  # in float16, 1 again
    optimizer.step()
    assert master.item() == pytest.approx(1.0003, abs=1e-6)
