import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import shim as amp
from shim.optimizers import FusedAdam, FusedLAMB

OPTIMIZERS = {
    "AdamW": lambda groups: torch.optim.AdamW(groups, 1e-3),
    "SGD": lambda groups: torch.optim.SGD(groups, 1e-2, 0.9),
    "SGD without state": lambda groups: torch.optim.SGD(groups, 1e-2),
    "RMSprop": lambda groups: torch.optim.RMSprop(groups, 1e-3),
    "FusedAdam": lambda groups: FusedAdam(groups, 1e-3),
    "FusedLAMB": lambda groups: FusedLAMB(groups, 1e-3),
}

pytestmark = [
    pytest.mark.usefixtures("one_rank"),
    pytest.mark.filterwarnings("ignore:TypedStorage is deprecated"),  # in the writer of torch 2.4
]


def start(seed, device, level="O2", kind="AdamW"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 2)).to(device)
    model.register_buffer("table", torch.randn(3, device=device))
    optimizer = OPTIMIZERS[kind]([{"params": model[2].parameters()}, {"params": model[:2].parameters()}])
    return amp.initialize(model, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)


def train(model, optimizer, steps=3):
    x = torch.arange(12.0, device=next(model.parameters()).device).view(4, 3).sin()
    for _ in range(steps):
        with amp.scale_loss(model(x).square().mean(), optimizer) as loss:
            loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
    return model.state_dict()


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def states(model, optimizer, options=None):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))


def resume(model, optimizer, folder, options=None):
    state = states(model, optimizer, options)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
    )


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_resuming_is_exact(kind, device, tmp_path):
    first, second = start(0, device, kind=kind), start(1, device, kind=kind)
    train(*first)
    dcp.save(states(*first), checkpoint_id=tmp_path)
    resume(*second, tmp_path, StateDictOptions(strict=kind != "SGD without state"))
    assert_identical(train(*second), train(*first))


@pytest.mark.parametrize("level", ["O2", "O5"])
@pytest.mark.parametrize("option", ["full_state_dict", "flatten_optimizer_state_dict"])
def test_under_ddp_and_with_options(option, level, device, tmp_path):
    options = StateDictOptions(**{option: True})
    first, second = (
        (nn.parallel.DistributedDataParallel(model), optimizer)
        for model, optimizer in (start(0, device, level), start(1, device, level))
    )
    train(*first)
    dcp.save(states(*first, options), checkpoint_id=tmp_path)
    resume(*second, tmp_path, options)
    assert_identical(train(*second), train(*first))


def test_a_float32_run_opens_the_checkpoint(device, tmp_path):
    half, plain = start(0, device), start(1, device, "O0")
    train(*half)
    dcp.save(states(*half), checkpoint_id=tmp_path)
    resume(*plain, tmp_path)
    assert_identical(plain[0].state_dict(), half[0].state_dict())
    assert_identical(plain[1].state_dict()["state"], half[1].state_dict()["state"])


@pytest.mark.parametrize("level", ["O2", "O3"])
def test_loading_into_a_state_dict_reaches_the_model(level, device, tmp_path):
    first, second = start(0, device, level, "SGD without state"), start(1, device, level, "SGD without state")
    dcp.save({"model": train(*first)}, checkpoint_id=tmp_path)
    train(*second, steps=1)
    dcp.load({"model": second[0].state_dict()}, checkpoint_id=tmp_path)
    assert_identical(train(*second), train(*first))
