import copy
import functools
import pickle

import pytest
import torch
from torch import nn

import shim as amp
from shim.core import casts
from shim.core.model.restore import restore


def build(device):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).to(device).eval()
    model[2].weight = model[0].weight
    model[0].register_buffer("table", torch.randn(3, device=device), persistent=False)
    model[2].register_buffer("table", model[0].table)
    return model


def names(model):
    return [sorted(vars(item)) for item in (*model.modules(), *model.parameters())]


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O4", "O5"])
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel, nn.Sequential])
def test_a_restored_model_is_the_one_that_was_built(level, wrap, device):
    model, plain, x = build(device), build(device), torch.randn(4, 3, device=device)
    want, weights = plain(x), list(model.parameters())
    amp.initialize(model, opt_level=level, verbosity=0)
    model(x).sum().backward()
    restore(wrap(model))
    assert torch.equal(model(x), want)
    assert list(map(id, model.parameters())) == list(map(id, weights))
    assert {weight.grad.dtype for weight in weights} == {torch.float32}
    assert model[0].table is model[2].table
    assert torch.equal(model[0].table, plain[0].table)
    assert names(model) == names(plain)
    assert b"shim" not in pickle.dumps(model)
    assert not casts.active()


def test_the_casts_stay_while_another_model_needs_them(device):
    first, second = amp.initialize([build(device), build(device)], opt_level="O1", verbosity=0)
    restore(first)
    assert second(torch.ones(1, 3, device=device)).dtype == torch.float16
    restore(second)
    assert second(torch.ones(1, 3, device=device)).dtype == torch.float32


@pytest.mark.parametrize("comes_first", [True, False])
def test_another_librarys_forward_stays(comes_first, device):
    model, x = build(device), torch.randn(4, 3, device=device)
    want = -model(x)
    if not comes_first:
        amp.initialize(model, opt_level="O2", verbosity=0)
    model.forward = functools.partial(lambda inner, x: -inner(x), model.forward)
    for level in ("O2", "O1"):
        amp.initialize(model, opt_level=level, verbosity=0)
        torch.testing.assert_close(model(x).float(), want, atol=0.01, rtol=0)
        restore(model)
        assert torch.equal(model(x), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_copy_runs_in_the_dtype_that_the_script_gave_it(dtype, device):
    model, x = build(device), torch.randn(4, 3, device=device)
    amp.initialize(model, opt_level="O2", verbosity=0)
    converted = copy.deepcopy(model).to(dtype)
    assert torch.equal(converted(x), nn.Sequential(*converted)(x.to(dtype)).float())
