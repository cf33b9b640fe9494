import copy
import io

import pytest
import torch
from torch import nn

import shim as amp
from shim.core import masters, models
from shim.core.policy import LEVELS


def build(seed, device):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3)), nn.BatchNorm1d(3), nn.Linear(3, 3)).to(device)
    model[2].weight = model[0][0].weight
    model.register_buffer("table", torch.randn(3, device=device))
    model.register_buffer("scratch", torch.randn(3, device=device), persistent=False)
    return model


def prepared(seed, device, level="O2"):
    model = build(seed, device)
    models.prepare(model, LEVELS[level], masters.remember)
    return model


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("level", ["O2", "O3", "O5"])
def test_every_modules_state_dict_is_float32_with_unrounded_weights(level, device):
    model, plain = prepared(0, device, level), build(0, device)
    plain.table = model.table.float()
    for module, original in zip(model.modules(), plain.modules(), strict=True):
        assert_identical(module.state_dict(), original.state_dict())
    assert copy.deepcopy(model).state_dict()["2.bias"].dtype == torch.float32


def test_ties_and_keep_vars(device):
    model = prepared(0, device)
    state = model.state_dict()
    assert state["2.weight"] is state["0.0.weight"]
    kept = model.state_dict(keep_vars=True)
    assert kept["2.weight"] is model[2].weight
    assert kept["table"] is model.table


def test_a_later_state_dict_never_reuses_an_earlier_ones_tensor(device):
    model = prepared(0, device)
    held = []
    for value in range(5):
        nn.init.constant_(model[2].weight, value)
        held.append(model.state_dict()["2.weight"])
    assert [tensor[0, 0].item() for tensor in held] == list(range(5))


def test_loading_is_exact_and_plain_torch_can_do_it(device):
    source, target = prepared(0, device), prepared(1, device)
    file = io.BytesIO()
    torch.save(source.state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    build(2, device).load_state_dict(state)
    target.load_state_dict(state)
    assert_identical(target.state_dict(), state)
    assert_identical(target.state_dict(keep_vars=True), source.state_dict(keep_vars=True))


@pytest.mark.parametrize("bad", [torch.ones(1), torch.ones(3, 1), "text"])
def test_a_value_that_torch_refuses_reaches_no_master(bad, device):
    model = prepared(0, device)
    before = model.state_dict()
    with pytest.raises(RuntimeError, match=r"2\.bias"):
        model.load_state_dict({"2.bias": bad}, strict=False)
    assert_identical(model.state_dict(), before)


def test_assigning_keeps_the_model_half(device):
    model, state = prepared(0, device), build(1, device).state_dict()
    model.load_state_dict(state, assign=True)
    assert_identical(model[2].bias.data, state["2.bias"].half())
    assert state["2.bias"].dtype == model(torch.ones(2, 3, device=device)).dtype == torch.float32


def test_weights_cast_by_hand_keep_their_masters_precision(device, monkeypatch):
    model, state = build(0, device).half(), build(1, device).state_dict()
    monkeypatch.setattr(amp._amp_state, "allow_incoming_model_not_fp32", True)
    optimizer = torch.optim.SGD([model[2].bias], lr=0.1)
    amp.initialize(model, optimizer, opt_level="O2", cast_model_type=False, verbosity=0)
    model.load_state_dict(state)
    (master,) = amp.master_params(optimizer)
    assert_identical([master.data, model.state_dict()["2.bias"]], [state["2.bias"]] * 2)
