"""Checkpoints: resuming exactly, and loading other weights into a running model."""

import io

import pytest
import torch
from torch import nn

import shim as amp
from shim.optimizers import FusedAdam, FusedLAMB, FusedNovoGrad
from tests.faults.runs import Run, assert_same, sgd, snapshot

OPTIMIZERS = {
    "Adam": torch.optim.Adam,
    "SGD-dampened": lambda params: torch.optim.SGD(params, lr=100.0, momentum=0.9, dampening=0.5),
    "RMSprop": torch.optim.RMSprop,
    "FusedAdam": FusedAdam,
    "FusedLAMB": FusedLAMB,
    "FusedNovoGrad": FusedNovoGrad,
}
ORDERS = ["model optimizer init", "model init optimizer", "optimizer init model", "init optimizer model"]


def normed():
    return nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


def train_gently(run, model, optimizer, batches):
    """The gradients' squares are far below the smallest float16."""
    for batch in batches:
        optimizer.zero_grad()
        run.backward(1e-5 * run.loss(model, batch), optimizer)
        optimizer.step()


def through_a_file(model, optimizer):
    file = io.BytesIO()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "amp": amp.state_dict()}, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def check_resume(run, make, order, steps):
    model, optimizer = run.setup(make, normed)
    run.overflow(model, optimizer)
    train_gently(run, model, optimizer, range(steps))
    saved = through_a_file(model, optimizer)
    train_gently(run, model, optimizer, range(3, 6))
    unbroken = through_a_file(model, optimizer)
    assert amp.status(optimizer).steps_taken == steps + 3

    model = run.model(normed, seed=1)
    holders = {"model": model, "optimizer": make(model.parameters())}
    for action in order.split():
        if action == "init":
            run.initialize(*holders.values())
        else:
            holders[action].load_state_dict(saved[action])
    amp.load_state_dict(saved["amp"])
    train_gently(run, *holders.values(), range(3, 6))
    resumed = through_a_file(*holders.values())
    torch.testing.assert_close(resumed["optimizer"]["state"], unbroken["optimizer"]["state"], rtol=0, atol=0)
    assert_same([resumed["model"], resumed["amp"]], [unbroken["model"], unbroken["amp"]])


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("level", ["O1", "O2", "O5"])
def test_resume_is_bit_identical_in_any_order(level, name, order, device):
    check_resume(Run(level, device, loss_scale="dynamic", max_loss_scale=2.0**24), OPTIMIZERS[name], order, steps=3)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_resume_when_every_step_so_far_was_skipped(name, device):
    check_resume(Run("O2", device, max_loss_scale=2.0**24), OPTIMIZERS[name], ORDERS[-1], steps=0)


def test_plain_torch_continues_from_a_checkpoint(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        plain = Run(None, run.device)
        successor, its_optimizer = plain.setup()
        successor.load_state_dict(model.state_dict())
        its_optimizer.load_state_dict(optimizer.state_dict())
        plain.train(successor, its_optimizer)
        return plain.moved(successor)

    like_float32(script)


@pytest.mark.parametrize("how", ["whole", "submodule", "partial", "parent", "half"])
def test_weights_loaded_mid_run_count(how, like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        other = {name: value.bfloat16().float() for name, value in run.model(seed=1).state_dict().items()}
        if how == "submodule":
            model[2].load_state_dict({"weight": other["2.weight"], "bias": other["2.bias"]})
        elif how == "partial":
            model.load_state_dict({"0.weight": other["0.weight"]}, strict=False)
        elif how == "parent":
            nn.ModuleDict({"net": model}).load_state_dict({f"net.{name}": value for name, value in other.items()})
        else:
            model.load_state_dict({name: v.bfloat16() if how == "half" else v for name, v in other.items()})
        model.start = snapshot(model)
        run.train(model, optimizer)
        return run.moved(model), model.state_dict()

    like_float32(script)


def test_weights_loaded_between_backward_and_step_count(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.backward(run.loss(model), optimizer)
        model.start = run.model(seed=1).state_dict()
        model.load_state_dict(model.start)
        optimizer.step()
        return run.moved(model)

    like_float32(script)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_weights_loaded_between_evaluations_count(mode, like_float32):
    def script(run):
        model, optimizer = run.setup()
        outputs = []
        for seed in range(3):
            model.load_state_dict(run.model(seed=seed).state_dict())
            with mode():
                outputs.append(model.eval()(run.random(0, 16, 6)))
        model.start = snapshot(model)
        run.train(model.train(), optimizer)
        return outputs, run.moved(model)

    like_float32(script)


def test_going_back_to_the_best_weights_is_exact(run):
    model, optimizer = run.setup(lambda params: torch.optim.SGD(params, lr=1e-4))  # too small to change a half weight
    best = snapshot(model)
    run.train(model, optimizer)
    first = snapshot(model)
    model.load_state_dict(best)
    assert_same(model.state_dict(), best)
    run.train(model, optimizer)
    assert_same(model.state_dict(), first)


def test_swapping_in_averaged_weights_for_an_evaluation_leaves_no_trace(run):
    results = []
    for swap in (False, True):
        model, optimizer = run.setup(sgd)
        run.train(model, optimizer)
        if swap:
            kept = snapshot(model)
            model.load_state_dict(model.start)
            run.loss(model)
            model.load_state_dict(kept)
        run.train(model, optimizer)
        results.append(model.state_dict())
    assert_same(*results)
