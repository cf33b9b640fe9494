"""`amp.restore` gives plain float32 objects back, in mid-run."""

import copy
import pickle

import pytest
import torch

import shim as amp
from shim.core import patching
from tests.faults.runs import Lookahead, Run, adamw, assert_same, rmsprop, sgd, snapshot

MAKERS = {
    "sgd": sgd,
    "adamw": adamw,
    "rmsprop": rmsprop,
    "fused": lambda params: amp.optimizers.FusedAdam(params, 0.01, eps=0.05),
    "lookahead": lambda params: Lookahead(sgd(params)),
}


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("then", [None, "O1", "O5"])
def test_training_goes_on_in_float32_or_at_another_level(then, make, level, device):
    def script(first, second):
        model, optimizer = first.setup(MAKERS[make])
        first.train(model, optimizer, range(4))
        amp.restore(model, optimizer)
        second.initialize(model, optimizer)
        second.train(model, optimizer, range(4, 8))
        return first.moved(model)

    plain = Run(None, device)
    expected = script(plain, plain)
    moved = script(Run(level, device), Run(then, device))
    assert all((moved[name] - value).norm() < 0.04 * value.norm() for name, value in expected.items())


def test_nothing_of_shim_stays_and_no_digit_is_lost(run):
    model, optimizer = run.setup(adamw)
    params, attributes = list(model.parameters()), set(vars(adamw(run.model().parameters())))
    run.train(model, optimizer)
    saved = snapshot(model), snapshot(optimizer)
    assert amp.restore(model, optimizer) == (model, optimizer)
    assert_same((snapshot(model), snapshot(optimizer)), saved)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, params)) == list(map(id, optimizer.state))
    assert {param.dtype for param in params} == {model[0](run.random(0, 2, 6)).dtype} == {torch.float32}
    assert set(vars(optimizer)) - {"_opt_called"} == attributes
    assert not patching.applied
    assert b"shim" not in pickle.dumps((model, optimizer))


def test_the_gradients_of_a_pass_are_true_and_scale_loss_goes_on_working(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.backward(run.loss(model), optimizer)
        amp.restore(model)  # its optimizer goes with it
        run.backward(run.loss(model, 1), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script)


@pytest.mark.parametrize("level", ["O1"])
def test_casts_stay_for_as_long_as_another_model_needs_them(run):
    first, second = run.setup(), run.setup(seed=1)
    x = run.random(0, 2, 2)
    amp.restore(*first)
    assert (x @ x).dtype == torch.float16
    amp.restore(*second)
    assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize("level", ["O2"])
def test_a_refused_call_changes_nothing(run):
    models = [run.model(seed=seed) for seed in (0, 1)]
    optimizer = sgd([param for model in models for param in model.parameters()])
    run.initialize(models, optimizer)
    before = copy.deepcopy([list(model.parameters()) for model in models])
    with pytest.raises(RuntimeError, match="Pass all of its models"):
        amp.restore(models[0], optimizer)
    with amp.scale_loss(run.loss(models[0]), optimizer), pytest.raises(RuntimeError, match="after the `with` block"):
        amp.restore(models, optimizer)
    assert_same([list(model.parameters()) for model in models], before)


def test_the_scripts_own_wrapper_of_step_stays(like_float32):
    def script(run):
        model, optimizer = run.setup()
        inner, calls = optimizer.step, []
        optimizer.step = lambda: calls.append(inner())
        run.train(model, optimizer)
        amp.restore(model, optimizer)
        run.train(model, optimizer)
        return len(calls), run.moved(model)

    like_float32(script)
