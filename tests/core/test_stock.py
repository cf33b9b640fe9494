"""torch.optim's SGD, Adam and AdamW on our kernels."""

import copy

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import shim as amp
from shim.core.update import torch_optim
from shim.torch_private import RELEASE


class MyAdam(Adam):
    pass


@pytest.fixture
def fused_steps(monkeypatch):
    calls, update = [], torch_optim.update
    monkeypatch.setattr(torch_optim, "update", lambda *args: (calls.append(1), update(*args)))
    return calls


def run(model, optimizer, steps, scaled=True):
    for i in steps:
        optimizer.zero_grad()
        used = list(model.parameters())[: 1 + i % 2]  # so that the step counts differ
        loss = sum(p.float().sum() for p in used) * (i - 1.5) / 8
        if scaled:
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
        else:
            loss.backward()
        optimizer.step()


def pair(cls, options, device):
    torch.manual_seed(0)
    model = nn.Linear(5, 3).to(device)
    return model, cls(model.parameters(), **{"lr": 0.1, **options})


COVERED = [
    (SGD, {}),
    (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    (SGD, {"momentum": 0.5, "dampening": 0.5}),
    (Adam, {"weight_decay": 0.1}),
    *[(Adam, {"weight_decay": 0.1, "decoupled_weight_decay": True})] * (RELEASE >= (2, 8)),
    (Adam, {"fused": True}),
    (AdamW, {"betas": (0.0, 0.5), "foreach": False}),
    (AdamW, {"lr": torch.tensor(0.1), "foreach": False}),
]
OWN = [(Adam, {"amsgrad": True}), (SGD, {"maximize": True}), (MyAdam, {}), (torch.optim.RMSprop, {})]


@pytest.mark.parametrize(("cls", "options"), COVERED + OWN, ids=lambda v: getattr(v, "__name__", None) or "-".join(v))
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_results_and_checkpoints_are_plain_pytorchs(cls, options, level, place, fused_steps):
    want, reference = pair(cls, options, place)
    model, optimizer = amp.initialize(*pair(cls, options, place), opt_level=level, verbosity=0)
    run(want, reference, range(4), scaled=False)
    run(model, optimizer, range(4))
    assert len(fused_steps) == (4 if any(options is covered for _, covered in COVERED) else 0)
    assert type(optimizer) is cls
    torch.testing.assert_close(model.state_dict(), want.state_dict())
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"])

    plain, loaded = pair(cls, options, place)
    plain.load_state_dict(model.state_dict())
    loaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    for owners in ((want, reference), (plain, loaded)):
        run(*owners, range(4, 6), scaled=False)
    torch.testing.assert_close(plain.state_dict(), want.state_dict())


def test_the_switch_takes_effect_mid_run(place, fused_steps):
    want, reference = pair(AdamW, {}, place)
    run(want, reference, range(6), scaled=False)
    model, optimizer = amp.initialize(*pair(AdamW, {}, place), opt_level="O2", verbosity=0)
    for enabled, steps in ((True, [0, 1]), (False, [2, 3]), (True, [4, 5])):
        amp.fuse_stock_optimizers(enabled)
        run(model, optimizer, steps)
    assert len(fused_steps) == 4
    torch.testing.assert_close(model.state_dict(), want.state_dict())


@pytest.mark.parametrize("after", [1, 3])
def test_state_can_be_cleared_at_any_step(device, after):
    pairs = pair(Adam, {}, device), amp.initialize(*pair(Adam, {}, device), opt_level="O1", verbosity=0)
    for scaled, (model, optimizer) in enumerate(pairs):
        run(model, optimizer, [1] * after, scaled)
        optimizer.state.clear()
        run(model, optimizer, [3], scaled)
    torch.testing.assert_close(pairs[1][0].state_dict(), pairs[0][0].state_dict())


def test_o0_is_pytorch_to_the_last_bit(device):
    want, reference = pair(Adam, {}, device)
    run(want, reference, range(4), scaled=False)
    model, optimizer = amp.initialize(*pair(Adam, {}, device), opt_level="O0", verbosity=0)
    run(model, optimizer, range(4))
    torch.testing.assert_close(model.state_dict(), want.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
def test_an_optimizers_own_step_waits_once():
    model, optimizer = amp.initialize(*pair(MyAdam, {}, "cuda"), opt_level="O2", verbosity=0)
    with pytest.warns(UserWarning) as heard:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            run(model, optimizer, range(5))
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in heard) == 5
