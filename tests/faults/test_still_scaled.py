"""Gradients that a block's optimizers don't own are unscaled where that is certain, and else reported when used."""

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_

import shim as amp
from tests.faults.runs import SCALE, Run, assert_near, sgd

dynamic_levels = pytest.mark.parametrize("level", ["O1", "O2"])
at_o1 = pytest.mark.parametrize("level", ["O1"])


def true_grads(run):
    model = (plain := Run(None, run.device)).model()
    plain.loss(model).backward()
    return model[2].weight.grad, model[0].weight.grad


@dynamic_levels
def test_a_block_that_reaches_only_a_model_without_an_optimizer_unscales_that(like_float32):
    def script(run):
        _, optimizer = run.setup()
        unrolled = run.model(seed=1)
        run.initialize(unrolled)
        run.backward(run.loss(unrolled), optimizer)
        return [param.grad for param in unrolled.parameters()]

    like_float32(script)


@at_o1
@pytest.mark.parametrize("use", ["clip", "step", "uninitialized step", "own pass"])
def test_using_a_scaled_gradient_warns_once(use, run):
    expected, model = true_grads(run)[0], run.model()
    first, second = sgd(model[0].parameters()), sgd(model[2].parameters())
    run.initialize(model, [first] if use == "uninitialized step" else [first, second])
    grads = []
    with pytest.warns(UserWarning, match=r"still multiplied by the loss scale: 2\.weight, 2\.bias\. .*amp\.") as said:
        for _ in range(2):
            model.zero_grad()
            run.backward(run.loss(model), first)
            grads.append(model[2].weight.grad.clone())
            if use == "own pass":
                run.backward(model[2].weight.sum() + model[2].bias.sum(), second)
            clip_grad_norm_(model.parameters(), 1.0) if use == "clip" else second.step()
    assert [warning.filename for warning in said] == [__file__]
    assert_near(grads[0], expected * SCALE, 1e-2)


@at_o1
@pytest.mark.parametrize("cure", ["zero", "zero-data", "divide", "divide-data"])
def test_a_script_that_deals_with_them_is_not_warned(cure, like_float32):
    def script(run):
        model = run.model()
        first, second = sgd(model[0].parameters()), sgd(model[2].parameters())
        run.initialize(model, [first, second])
        for batch in range(3):
            model.zero_grad()
            run.backward(run.loss(model, batch), first)
            for param in model[2].parameters():
                grad = param.grad.data if "data" in cure else param.grad
                grad.zero_() if "zero" in cure else grad.div_(1 if run.plain else SCALE)
            clip_grad_norm_(model.parameters(), 0.5)
            first.step()
            second.step()
        return run.moved(model)

    like_float32(script)


@dynamic_levels
@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_gradient_that_two_parameters_share_is_unscaled_once(optimizers, run):
    model = nn.ParameterList([torch.ones(4), torch.ones(4)]).to(run.device)
    owners = [sgd(model.parameters())] if optimizers == 1 else [sgd([param]) for param in model]
    run.initialize(model, owners)
    with amp.scale_loss(3 * model[0].float().sum(), owners) as scaled:
        scaled.backward()
        model[1].grad = model[0].grad
    assert [p.grad.tolist() for owner in owners for p in amp.master_params(owner)] == [[3.0] * 4] * 2


@at_o1
def test_earlier_gradients_that_two_parameters_share_each_get_their_own_sum(run):
    model = nn.ParameterList([torch.ones(4), torch.ones(4)]).to(run.device)
    run.initialize(model, optimizer := sgd(model.parameters()))
    model[0].grad = model[1].grad = torch.ones_like(model[0])
    run.backward(2 * model[0].sum() + 4 * model[1].sum(), optimizer)
    assert [param.grad.tolist() for param in model] == [[3.0] * 4, [5.0] * 4]


@pytest.mark.parametrize("level", ["O2"])
def test_gradients_assigned_by_hand_are_ignored_and_the_warning_names_master_params(run):
    model, optimizer = run.setup()
    for param in model.parameters():
        param.grad = torch.ones_like(param)
    with pytest.warns(UserWarning, match=r"Assign gradients of your own to amp\.master_params\(optimizer\)"):
        optimizer.step()
    assert not any(moved.any() for moved in run.moved(model).values())


@dynamic_levels
@pytest.mark.parametrize("new", ["throw-away optimizer", "optimizer", "model"])
def test_initializing_for_each_round_does_not_stall_training(new, run):
    options = {"max_loss_scale": 2.0**24}
    model, optimizer = run.setup(lambda params: torch.optim.SGD(params, 1e-4), **options)
    taken = 0
    for batch in range(20):
        if new == "throw-away optimizer":
            run.setup(seed=1, **options)
        else:
            model = run.model() if new == "model" else model
            optimizer = torch.optim.SGD(model.parameters(), 1e-4)
            run.initialize(model, optimizer, **options)
        optimizer.zero_grad()
        run.backward(run.loss(model, batch) * 200, optimizer)  # overflows above a scale of 2**8
        optimizer.step()
        taken += not amp.status(optimizer).last_step_skipped
    assert taken >= 9


@at_o1
@pytest.mark.parametrize("period", [1, 3, 5])
def test_a_scaled_gradient_that_comes_now_and_then_or_is_multiplied_is_found_too(period, run):
    model, optimizer = run.setup()
    centre = nn.Parameter(torch.zeros(3, device=run.device))
    for_centre = torch.optim.SGD([centre], 1.0)
    with pytest.warns(
        UserWarning, match=r"SGD\.step\(\) is about to apply gradients that are still multiplied"
    ) as said:
        for batch in range(1, 11):
            optimizer.zero_grad()
            for_centre.zero_grad()
            run.backward(run.loss(model, batch) + (centre.sum() if batch % period == 0 else 0), optimizer)
            if centre.grad is not None:
                centre.grad.data *= 2
                for_centre.step()
    assert len(said) == 1
    assert centre.tolist() == [-2 * SCALE * (10 // period)] * 3


@at_o1
def test_clipping_inside_the_block_warns_once(run):
    model, optimizer = run.setup()
    with pytest.warns(UserWarning, match=r"after the `with amp\.scale_loss` block") as said:
        for _ in range(2):
            optimizer.zero_grad()
            with amp.scale_loss(run.loss(model), optimizer) as scaled:
                scaled.backward()
                clip_grad_norm_(model.parameters(), 1.0)
    assert len(said) == 1
    assert float(amp.clip_grad_norm_(optimizer, 1.0)) == pytest.approx(1 / SCALE, rel=1e-3)


@dynamic_levels
def test_short_runs_that_have_one_clean_pass_each_start_afresh(run):
    for _ in range(5):
        model, optimizer = run.setup()
        assert amp.status(optimizer).loss_scale == SCALE
        for _ in range(3):
            run.overflow(model, optimizer)
        run.train(model, optimizer, [0])
