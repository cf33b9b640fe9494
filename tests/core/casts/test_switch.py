from inspect import isroutine

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shim as amp
from shim.core import casts
from shim.core.policy import OptionError
from shim.torch_private import autocast as private


def picture_of_torch(device):
    owners = [torch, F, torch.Tensor, nn.Module, private.FUNCTION_NODE, private.THREAD_ENTRY[0]]
    owners += [owner for owner, _ in private.ENGINE_ENTRIES]
    return (
        [
            {
                name: (id(value), getattr(value, "__code__", None))
                for name, value in vars(owner).items()
                if isroutine(value)
            }
            for owner in owners
        ],
        [private.has_rule(op, device) for name in ("std", "lstm", "addmm_") for op in private.operators(name)],
        (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled()),
    )


def test_disable_puts_torch_back(device):
    before = picture_of_torch(device)
    casts.register(F, "interpolate", "half")
    casts.enable([device], torch.float16)
    casts.enable([device], torch.bfloat16, allow_banned=True)
    casts.register(torch.Tensor, "sigmoid", "float")
    assert casts.active()
    assert all(now != then for now, then in zip(picture_of_torch(device), before, strict=True))
    casts.disable()
    casts.disable()
    assert not casts.active()
    assert picture_of_torch(device) == before


def test_autocasts_own_rules_come_back(on, device, single, half):
    casts.disable()
    with torch.autocast(device, torch.float16):
        if device == "cuda":
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(single, single)
        else:
            assert F.binary_cross_entropy(half, half).dtype == torch.float32


def test_enabling_again_changes_nothing(on, device):
    before = picture_of_torch(device)
    casts.enable([device], torch.float16)
    assert picture_of_torch(device) == before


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
