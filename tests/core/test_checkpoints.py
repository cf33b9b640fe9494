import copy
import io

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

import shim as amp
from shim.core.model import prepare as models
from shim.core.policy import LEVELS
from shim.core.weights import masters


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


@pytest.mark.parametrize("level", ["O2", "O3", "O5"])
def test_a_buffer_keeps_its_digits_until_it_changes(level, device):
    model, want = prepared(0, "cpu", level).to(device), build(0, "cpu").table.to(device)
    assert_identical(copy.deepcopy(model).state_dict()["table"], want)
    model.table[0] = want[0] = 5
    assert_identical(model.state_dict()["table"], want)
    model.table = model.table.new_ones(4)
    assert_identical(model.state_dict()["table"], torch.ones(4, device=device))


@pytest.mark.parametrize("assign", [False, True])
def test_a_loaded_buffer_keeps_its_digits_and_not_the_callers_memory(assign, device):
    model, state = prepared(0, device), build(1, device).state_dict()
    model.load_state_dict(state, assign=assign)
    state["table"].mul_(1.0001)
    assert_identical(model.state_dict()["table"], build(1, device).table)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def add_doubling(layer):
    parametrize.register_parametrization(layer, "weight", Doubled())


@pytest.mark.parametrize("add", [add_doubling, parametrizations.weight_norm, parametrizations.spectral_norm])
@pytest.mark.parametrize("level", ["O2", "O5"])
def test_resuming_is_exact_after_a_parametrization_was_added(add, level, device):
    def start(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 1)).to(device)
        optimizer = torch.optim.Adam(model.parameters(), 1e-3)
        amp.initialize(model, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)
        known = set(model.parameters())
        add(model[0])
        if new := [weight for weight in model.parameters() if weight not in known]:
            optimizer.add_param_group({"params": new})
        return model, optimizer

    def train(model, optimizer):
        for _ in range(3):
            optimizer.zero_grad()
            with amp.scale_loss(model(torch.ones(2, 3, device=device)).square().mean(), optimizer) as loss:
                loss.backward()
            optimizer.step()
        return model.state_dict()

    first, second = start(0), start(1)
    assert {value.dtype for value in train(*first).values()} == {torch.float32}
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    assert_identical(train(*second), train(*first))


def test_a_weight_keeps_its_digits_when_its_parametrization_goes(device):
    layer = nn.Linear(3, 3, bias=False).to(device)
    want = copy.deepcopy(layer.state_dict())
    add_doubling(layer)
    amp.initialize(layer, opt_level="O2", verbosity=0)
    parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
    assert_identical(layer.state_dict(), want)


@pytest.mark.parametrize("add", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_model_may_come_again_after_a_parametrization_was_added(add, device):
    model = amp.initialize(nn.Sequential(nn.Linear(3, 3)).to(device), opt_level="O2", verbosity=0)
    add(model[0])
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
    assert_identical([master.half() for master in amp.master_params(optimizer)], list(model.parameters()))
