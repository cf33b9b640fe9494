import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shim as amp
from shim.lists import functional_overrides as lists


@pytest.fixture(autouse=True)
def _scratch_lists(monkeypatch):
    monkeypatch.setattr(lists, "FP16_FUNCS", list(lists.FP16_FUNCS))
    monkeypatch.setattr(lists, "FP32_FUNCS", list(lists.FP32_FUNCS))


def results(device):
    amp.initialize(nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    x = torch.ones(2, 2, device=device)
    return [y.dtype for y in (F.softmax(x, 0), F.softplus(x.half()), F.relu(x.half()), F.linear(x, x))]


def test_every_listed_name_exists():
    assert [name for name in lists.FP16_FUNCS + lists.FP32_FUNCS if not hasattr(F, name)] == []


def test_edits_take_effect_and_can_be_taken_back(device):
    half, single = torch.float16, torch.float32
    before = list(lists.FP16_FUNCS), list(lists.FP32_FUNCS)
    lists.FP32_FUNCS.remove("softmax")
    lists.FP16_FUNCS.append("softmax")
    lists.FP32_FUNCS.remove("softplus")
    lists.FP16_FUNCS.remove("linear")
    lists.FP32_FUNCS += ["relu", "not_in_this_torch"]
    assert results(device) == [half, half, single, single]
    lists.FP16_FUNCS, lists.FP32_FUNCS = before
    assert results(device) == [single, single, half, half]
