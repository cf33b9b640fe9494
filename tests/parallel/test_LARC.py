import copy
import pickle

import pytest
import torch
from torch import nn

import shim as amp
from shim.parallel.LARC import LARC


def parameter(values, grad, device="cpu"):
    weight = nn.Parameter(torch.tensor(values, device=device))
    weight.grad = None if grad is None else torch.tensor(grad, device=device)
    return weight


@pytest.mark.parametrize(
    ("clip", "lr", "factor"),
    [(False, 0.5, 0.02), (True, 0.5, 0.04), (True, 0.01, 1.0), (True, 0.0, 1.0)],
)
def test_rule(device, backend, clip, lr, factor):
    """|w| = 5 and |g| = 4, so with a decay of 0.2 the rate is 0.02 * 5 / (4 + 1)."""
    values = [([3.0, 4.0], [0.0, 4.0]), ([0.0, 0.0], [1.0, 2.0]), ([1.0, 2.0], [0.0, 0.0]), ([1.0, 2.0], None)]
    weights = [parameter(*pair, device) for pair in values]
    optimizer = LARC(torch.optim.SGD(weights, lr=lr, weight_decay=0.2), clip=clip)
    optimizer.step()
    want = [[3 - lr * factor * 0.6, 4 - lr * factor * 4.8], [-lr, -2 * lr], [1, 2], [1, 2]]
    assert [weight.tolist() for weight in weights] == [pytest.approx(row) for row in want]
    assert optimizer.param_groups[0]["weight_decay"] == 0.2


def test_a_closure_runs_before_the_rates_are_found():
    weight = parameter([2.0], None)

    def closure():
        loss = 7 * weight.sum()
        loss.backward()
        return loss

    assert LARC(torch.optim.SGD([weight], lr=1.0), trust_coefficient=0.25).step(closure).item() == 14
    assert weight.item() == pytest.approx(1.5)


def test_a_failed_step_keeps_the_decay():
    inner = torch.optim.SGD([parameter([1.0], [1.0])], lr=0.1, weight_decay=0.5)
    inner.register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        LARC(inner).step()
    assert inner.param_groups[0]["weight_decay"] == 0.5


def test_it_shares_everything_with_the_inner_optimizer():
    inner = torch.optim.SGD([parameter([1.0], [1.0])], lr=0.1, momentum=0.9)
    optimizer = LARC(inner, trust_coefficient=0.5)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())  # which replaces the inner optimizer's groups and state
    optimizer.add_param_group({"params": [parameter([1.0], [1.0])]})
    optimizer.zero_grad()
    assert optimizer.optim is inner
    assert optimizer.param_groups is inner.param_groups
    assert optimizer.state is inner.state
    assert [group["params"][0].grad for group in inner.param_groups] == [None, None]
    for clone in copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)):
        assert (clone.trust_coefficient, len(clone.param_groups), len(clone.state)) == (0.5, 2, 1)


def stock(weights):
    return torch.optim.SGD(weights, lr=1.0)


def without_master_grads(weights):
    return amp.optimizers.FusedSGD(weights, lr=1.0, materialize_master_grads=False)


@pytest.mark.parametrize("inner", [stock, without_master_grads])
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("wrap_first", [True, False])
def test_with_amp_it_adapts_clips_and_skips(device, inner, level, wrap_first):
    model = nn.Linear(1, 1, bias=False).to(device)
    nn.init.constant_(model.weight, 2.0)
    optimizer = LARC(inner(model.parameters()), 0.25) if wrap_first else inner(model.parameters())
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8.0, verbosity=0)
    optimizer = optimizer if wrap_first else LARC(optimizer, 0.25)
    seen = []
    for x in 3.0, float("inf"), 5.0:
        optimizer.zero_grad()
        with amp.scale_loss(model(torch.full((1,), x, device=device)).sum(), optimizer) as scaled:
            scaled.backward()
        amp.clip_grad_norm_(optimizer, 4.0)
        optimizer.step()
        seen.append(model.weight.item())
    assert seen == pytest.approx([1.5, 1.5, 1.125])


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("scheduler_first", [True, False])
def test_it_takes_a_scheduler_and_can_then_be_copied(device, level, scheduler_first):
    model = nn.Linear(1, 1, bias=False).to(device)
    nn.init.constant_(model.weight, 2.0)
    optimizer = LARC(stock(model.parameters()), 0.25, clip=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if scheduler_first else None
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=8.0, verbosity=0)
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for _ in range(2):
        optimizer.zero_grad()
        with amp.scale_loss(model.weight.sum(), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        scheduler.step()
    for clone in copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)):
        (weight,) = clone.param_groups[0]["params"]
        weight.grad = torch.ones_like(weight)
        clone.step()
        assert weight.item() == pytest.approx(2 * (1 - 1 / 4) * (1 - 1 / 8) * (1 - 1 / 16))
    assert model.weight.item() == pytest.approx(2 * (1 - 1 / 4) * (1 - 1 / 8))


def test_grad_scaler_unscales_for_it_whatever_the_inner_optimizer_offers(device):
    weight, scaler = torch.full((1,), 2.0, device=device, requires_grad=True), torch.amp.GradScaler(device)
    optimizer = LARC(amp.optimizers.FusedAdam([weight], lr=0.5, capturable=True))
    scaler.scale(weight.sum() * float("inf")).backward()
    scaler.step(optimizer)
    assert weight.item() == 2


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_step_never_waits_for_the_gpu():
    weight = parameter([3.0, 4.0], [0.0, 4.0], "cuda")
    optimizer = LARC(torch.optim.SGD([weight], lr=0.5, weight_decay=0.2))
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert weight.tolist() == pytest.approx([2.988, 3.904])
