import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shim as amp
from shim.core import casts
from shim.core.policy import OptionError


def test_autocasts_own_rules_come_back(on, device, single, half):
    casts.disable()
    with torch.autocast(device, torch.float16):
        if device == "cuda":
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(single, single)
        else:
            assert F.binary_cross_entropy(half, half).dtype == torch.float32


def test_only_the_named_device_types_cast():
    x = torch.ones(2, 2)
    casts.enable(["meta"], torch.float16)
    assert not casts.active()
    casts.enable(["cuda"], torch.float16)
    assert (x @ x).dtype == torch.float32
    assert x.half().exp_().dtype == torch.float16
    casts.enable(["cpu"], torch.float16)
    assert (x @ x).dtype == torch.float16
    assert torch.is_autocast_enabled("cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(("first", "then", "dtype"), [("cpu", "cuda", torch.float16), ("cuda", "cpu", torch.float32)])
def test_casts_follow_a_model_to_the_gpu_but_not_back(first, then, dtype):
    model = amp.initialize(nn.Linear(2, 2).to(first), opt_level="O1", verbosity=0)
    x = torch.ones(2, 2, device=then)
    assert model.to(then)(x).dtype == (x @ x).dtype == dtype


def test_after_disable_a_model_runs_in_float32(device, single):
    model = amp.initialize(nn.Linear(4, 4).to(device), opt_level="O1", verbosity=0)
    casts.disable()
    assert model(single).dtype == torch.float32


def test_a_wrong_dtype_is_refused():
    with pytest.raises(OptionError, match=r"float32.*float16"):
        casts.enable(["cpu"], torch.float32)
    assert not casts.active()


def test_allowing_banned_functions_keeps_the_low_precision(device, single):
    model = amp.initialize(nn.Linear(4, 4).to(device), opt_level="O4", verbosity=0)
    amp.init(allow_banned=True)
    assert model(single).dtype == (single @ single).dtype == torch.bfloat16
    assert single.bfloat16().exp_().dtype == torch.bfloat16


@pytest.mark.gpu
def test_the_cpu_is_left_alone_once_the_last_model_has_moved_to_the_gpu():
    x = torch.full((2, 2), 300.0)
    first, second = amp.initialize([nn.Linear(2, 2), nn.Linear(2, 2)], opt_level="O1", verbosity=0)
    first.cuda()
    assert second(x).dtype == (x.cuda() @ x.cuda()).dtype == torch.float16
    nn.Sequential(second).to("cuda")
    assert torch.equal(x @ x, torch.full((2, 2), 180000.0))
    assert x.half().exp_().dtype == first(x.cuda()).dtype == torch.float16
    assert not torch.is_autocast_enabled("cpu")
