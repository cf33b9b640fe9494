import io
import math
from collections import Counter

import pytest
import torch
from torch import nn

import shim as amp
from shim.core.model import harm


@pytest.fixture(autouse=True)
def _nothing_read_yet(monkeypatch):
    monkeypatch.setattr(harm, "_waits", Counter())


def initialize(models, level="O2", optimizer=None):
    amp.initialize(models, optimizer, opt_level=level, verbosity=0)


def with_table(values, device):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
    model[0].register_buffer("table", torch.tensor(values, device=device))
    return model


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_a_value_that_becomes_infinite_is_named_and_stays_whole_in_checkpoints(level, device):
    model = with_table([70001.0, 1.001], device)
    with pytest.warns(UserWarning, match=r"0\.table infinite.*amp\.keep_float32\(model, '0\.table'\)") as heard:
        initialize(model, level)
    assert [warning.filename for warning in heard] == [__file__]
    assert model[0].table[0] == math.inf
    assert torch.equal(model.state_dict()["0.table"].cpu(), torch.tensor([70001.0, 1.001]))


@pytest.mark.parametrize(
    ("values", "level", "keep"),
    [([65519.0, -math.inf], "O2", "1"), ([1e30], "O5", "1"), ([1e30], "O1", "1"), ([1e30], "O2", "0.table")],
)
def test_values_that_fit_or_were_infinite_get_no_warning(values, level, keep, device):
    model = with_table(values, device)
    initialize(amp.keep_float32(model, keep), level)
    torch.testing.assert_close(model[0].table.float().cpu(), torch.tensor(values), rtol=0.01, atol=0)


def test_loading_a_value_that_becomes_infinite(device):
    model = with_table([1.0], device)
    initialize(model)
    with pytest.warns(UserWarning, match=r"load_state_dict makes values of 0\.table infinite"):
        model.load_state_dict(with_table([1e5], device).state_dict())
    assert (model[0].table.item(), model.state_dict()["0.table"].item()) == (math.inf, 1e5)


@pytest.mark.gpu
def test_a_model_for_every_batch_stops_waiting_for_the_gpu(no_waiting):
    def build_and_load(model):
        initialize(model, "O3")
        model.load_state_dict(state)

    state = with_table([1.001], "cuda").state_dict()
    for _ in range(8):
        build_and_load(with_table([2.001], "cuda"))
    model = with_table([2.001], "cuda")
    with no_waiting():
        build_and_load(model)
    file, places = io.BytesIO(), set()
    torch.save(model.cpu(), file)
    file.seek(0)
    loaded = torch.load(file, lambda storage, place: places.add(place) or storage, weights_only=False)
    assert places == {"cpu"}
    assert torch.equal(loaded.state_dict()["0.table"], torch.tensor([1.001]))


@pytest.mark.parametrize("view", [lambda weight: weight, torch.t, lambda weight: weight[1:]])
def test_weights_that_share_memory(view, device):
    def tied():
        first, second = nn.Linear(2, 2).to(device), nn.Linear(2, 2).to(device)
        second.weight = nn.Parameter(view(first.weight.data))
        return nn.ModuleDict({"a": first, "b": second})

    def stays_tied(model):
        model.a.weight.data.fill_(7)
        return bool((model.b.weight == 7).all())

    model = tied()
    with pytest.warns(UserWarning, match=r"unties b\.weight from a\.weight.*keep_float32"):
        initialize(model)
    assert not stays_tied(model)
    model = tied()
    initialize(amp.keep_float32(model, "*.weight"))
    assert stays_tied(model)


def test_an_optimizer_on_one_flat_buffer(device):
    model, whole = nn.Linear(2, 2).to(device), nn.Parameter(torch.ones(6, device=device))
    model.weight.data, model.bias.data = whole.data[:4].view(2, 2), whole.data[4:]
    with pytest.warns(UserWarning, match="unties .*an optimizer's parameter"):
        initialize(model, optimizer=torch.optim.SGD([whole], 0.1))
    whole.data.zero_()
    assert model.bias.tolist() == [1, 1]


def test_neighbours_in_memory_and_true_ties_get_no_warning(device):
    whole = torch.randn(2, 4, device=device)
    model = nn.ModuleList([nn.LSTM(2, 2), nn.Linear(2, 2), nn.Linear(2, 2), nn.Linear(2, 2)]).to(device)
    model[1].weight, model[2].weight = nn.Parameter(whole[:, :2]), nn.Parameter(whole[:, 2:])
    model[3].weight = model[1].weight
    initialize(model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    assert torch.equal(torch.cat([model[3].weight, model[2].weight], 1), whole.half())
