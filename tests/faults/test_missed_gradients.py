"""Work on gradients that the masters never see gets one warning, and correct scripts get none."""

import pytest
import torch
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import shim as amp
from tests.faults.runs import adamw, rmsprop, sgd

with_masters = pytest.mark.parametrize("level", ["O2", "O5"])


def assign(params):
    for param in params:
        param.grad = param.grad * 0.5


def drop(params):
    next(iter(params)).grad = None


EDITS = {
    "norm": lambda params: clip_grad_norm_(params, 0.1),
    "value": lambda params: clip_grad_value_(params, 0.05),
    "assign": assign,
    "drop": drop,
}


def edited_steps(run, model, optimizer, edit):
    for batch in range(3):
        optimizer.zero_grad()
        run.backward(run.loss(model, batch), optimizer)
        edit()
        optimizer.step()
    return run.moved(model)


@with_masters
@pytest.mark.parametrize("make", [sgd, rmsprop])
@pytest.mark.parametrize("edit", EDITS)
def test_editing_the_half_gradients_warns_once(edit, make, run):
    model, optimizer = run.setup(make)
    with pytest.warns(UserWarning, match=r"0\.weight.*amp\.master_params\(optimizer\)") as caught:
        edited_steps(run, model, optimizer, lambda: EDITS[edit](model.parameters()))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("make", [sgd, adamw, rmsprop])
@pytest.mark.parametrize("edit", EDITS)
def test_editing_the_gradients_of_master_params_is_quiet_and_right(edit, make, like_float32):
    def script(run):
        model, optimizer = run.setup(make)
        return edited_steps(run, model, optimizer, lambda: EDITS[edit](run.params(optimizer)))

    like_float32(script)


@with_masters
@pytest.mark.parametrize("good_steps", [0, 2])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_forgetting_scale_loss_warns_once(set_to_none, good_steps, run):
    model, optimizer = run.setup()
    run.train(model, optimizer, range(good_steps))
    with pytest.warns(UserWarning, match=r"amp\.scale_loss") as caught:
        for batch in range(3):
            optimizer.zero_grad(set_to_none)
            run.loss(model, batch).backward()
            optimizer.step()
    assert len(caught) == 1


@with_masters
def test_a_second_backward_outside_the_block_warns(run):
    model, optimizer = run.setup()
    with pytest.warns(UserWarning, match=r"every backward inside amp\.scale_loss") as caught:
        edited_steps(run, model, optimizer, lambda: run.loss(model).backward())
    assert len(caught) == 1


@with_masters
def test_an_optimizer_left_out_of_scale_loss_warns(run):
    model = run.model()
    first, second = sgd(model[0].parameters()), sgd(model[2].parameters())
    run.initialize(model, [first, second])
    run.backward(run.loss(model), first)
    first.step()
    with pytest.warns(UserWarning, match=r"2\.weight.*every optimizer"):
        second.step()


@with_masters
def test_clipping_each_half_model_of_two_warns_for_both(run):
    pairs = [run.setup(seed=seed) for seed in range(2)]
    for model, optimizer in pairs:
        run.backward(run.loss(model), optimizer)
    for model, optimizer in pairs:
        clip_grad_norm_(model.parameters(), 0.1)
        with pytest.warns(UserWarning, match="master_params"):
            optimizer.step()


def test_reading_gradients_and_stepping_without_a_pass_are_quiet(like_float32):
    def script(run):
        model, optimizer = run.setup()
        optimizer.step()
        edited_steps(run, model, optimizer, lambda: [float(param.grad.norm()) for param in model.parameters()])
        optimizer.zero_grad()
        optimizer.step()
        return run.moved(model)

    like_float32(script)


def test_clipping_between_passes(like_float32):
    def script(run):
        model, optimizer = run.setup()
        norms = []
        for batch in range(3):
            run.backward(run.loss(model, batch), optimizer)
            plain = run.plain or batch == 1
            norms.append(clip_grad_norm_(run.params(optimizer), 0.5) if plain else amp.clip_grad_norm_(optimizer, 0.5))
        optimizer.step()
        return torch.stack(norms), run.moved(model)

    like_float32(script)


@with_masters
def test_clipping_the_half_gradients_between_passes_warns(run):
    model, optimizer = run.setup()

    def clip_and_accumulate():
        clip_grad_norm_(model.parameters(), 0.1)
        run.backward(run.loss(model), optimizer)

    with pytest.warns(UserWarning, match=r"amp\.master_params") as caught:
        edited_steps(run, model, optimizer, clip_and_accumulate)
    assert len(caught) == 1


@with_masters
@pytest.mark.parametrize("good_steps", [0, 2])
def test_a_plain_backward_ahead_of_the_block_warns(good_steps, run):
    model, optimizer = run.setup()
    run.train(model, optimizer, range(good_steps))
    with pytest.warns(UserWarning, match="never reached the float32 master") as caught:
        for _ in range(3):
            optimizer.zero_grad()
            run.loss(model).backward()
            run.backward(run.loss(model), optimizer)
            run.loss(model).item()  # on a GPU, lets the answer arrive
            optimizer.step()
    assert len(caught) == 1


@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_that_are_given_up_get_no_warning(set_to_none, like_float32):
    def script(run):
        model, optimizer = run.setup()
        for batch in range(3):
            run.loss(model).backward()
            model.zero_grad(set_to_none)
            run.backward(run.loss(model), optimizer)
            clip_grad_norm_(model.parameters(), 0.1)
            model.zero_grad(set_to_none)
            run.backward(run.loss(model, batch), optimizer)
            optimizer.step()
        return run.moved(model)

    like_float32(script)


def test_a_delayed_pass_is_not_taken_for_an_edit_by_another_optimizers_block(like_float32):
    def script(run):
        (model, optimizer), (other, its_optimizer) = run.setup(), run.setup(seed=1)
        run.backward(run.loss(model), optimizer)
        run.backward(run.loss(model, 1), optimizer, delay_unscale=True)
        run.backward(run.loss(other), its_optimizer)
        run.backward(run.loss(model, 2), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script)


@with_masters
def test_gradients_that_an_earlier_optimizer_left_get_no_warning(run):
    model, optimizer = run.setup()
    run.train(model, optimizer)
    optimizer = sgd(model.parameters())
    run.initialize(model, optimizer)
    run.backward(run.loss(model), optimizer)
    optimizer.step()
    assert amp.status(optimizer).steps_taken == 1
