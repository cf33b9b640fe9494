"""Loss scales cross between shim and torch.amp.GradScaler."""

import math

import pytest
import torch
from torch import nn

import shim as amp


def start(**options):
    model = nn.Linear(1, 1)
    return amp.initialize(model, torch.optim.SGD(model.parameters(), 0.0), verbosity=0, **options)


def grad_scaler_scales(scaler, factors):
    weight = torch.ones(1, requires_grad=True)
    optimizer, scales = torch.optim.SGD([weight], 0.0), []
    for factor in factors:
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales


def amp_scales(model, optimizer, factors):
    scales = []
    for factor in factors:
        optimizer.zero_grad()
        with amp.scale_loss(model.bias.sum() * factor, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        scales.append(amp.status(optimizer).loss_scale)
    return scales


def test_both_directions_go_on_with_the_same_scales():
    theirs = torch.amp.GradScaler("cpu")
    theirs.load_state_dict(amp.to_grad_scaler_state({"loss_scaler0": {"loss_scale": 64.0, "unskipped": 1998}}))
    model, optimizer = start(opt_level="O1")
    amp.load_state_dict(theirs.state_dict())
    factors = [1, 1, 1, math.inf, 1]
    assert amp_scales(model, optimizer, factors) == grad_scaler_scales(theirs, factors) == [64, 128, 128, 64, 64]
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 64.0, "unskipped": 1}}
    assert amp.to_grad_scaler_state(amp.state_dict()) == theirs.state_dict()


@pytest.mark.parametrize(("level", "scale"), [("O2", 8.0), ("O5", 1.0)])
def test_every_dynamic_scaler_and_no_static_one_takes_the_scale(level, scale):
    start(opt_level=level, num_losses=2)
    amp.load_state_dict(torch.amp.GradScaler("cpu", init_scale=8.0).state_dict())
    assert [entry["loss_scale"] for entry in amp.state_dict().values()] == [scale, scale]


def test_another_schedule_is_reported_and_the_scale_still_loads():
    start(opt_level="O2")
    with pytest.warns(UserWarning, match="'growth_interval': 100}"):
        amp.load_state_dict(torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=100).state_dict())
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 8


def test_a_count_past_the_interval_still_grows():
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(amp.to_grad_scaler_state({"loss_scaler1": {"loss_scale": 4.0, "unskipped": 9000}}, 1))
    assert grad_scaler_scales(scaler, [1]) == [8]


def test_an_unknown_loss_id_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"loss_id=1 .* \[0\]"):
        amp.to_grad_scaler_state({"loss_scaler0": {"loss_scale": 4.0, "unskipped": 0}}, 1)
