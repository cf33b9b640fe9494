"""An exception or Ctrl-C inside `scale_loss` takes back that pass, and nothing else."""

import pytest
import torch

import shim as amp
from tests.faults.runs import assert_same, rmsprop, sgd, steep

ERRORS = [torch.OutOfMemoryError, KeyboardInterrupt]


def failed_pass(run, model, optimizer, error=KeyboardInterrupt, when="after", **options):
    """Float32 leaves the batch out."""

    def fail(*_):
        raise error

    if run.plain:
        return
    hidden = model[0](run.random(9, 16, 6).to(model[0].weight.dtype))
    if when == "during":  # the last layer has its gradients by then, and the first has not
        hidden.register_hook(fail)
    with pytest.raises(error), amp.scale_loss(model[2](hidden).float().mean(), optimizer, **options) as scaled:
        if when != "before":
            scaled.backward()
        fail()


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize("when", ["before", "during", "after"])
def test_earlier_gradients_and_the_scaler_are_intact(error, when, run):
    model, optimizer = run.setup(loss_scale="dynamic")
    run.backward(run.loss(model), optimizer)
    before = [run.grads(optimizer), amp.state_dict()]
    failed_pass(run, model, optimizer, error, when)
    assert_same([run.grads(optimizer), amp.state_dict()], before)


@pytest.mark.parametrize("make", [sgd, rmsprop])
@pytest.mark.parametrize("passes", ["x", "gx", "xg", "gxg", "dxg", "gdxxg", "dXg", "Xg"])
def test_the_step_is_that_of_the_other_passes(passes, make, like_float32):
    """g is a good pass, d a delayed one, x one that fails and X a delayed one that fails."""

    def script(run):
        model, optimizer = run.setup(make)
        for _ in range(2):
            optimizer.zero_grad()
            for batch, kind in enumerate(passes):
                if kind in "xX":
                    failed_pass(run, model, optimizer, when="during", delay_unscale=kind == "X")
                else:
                    run.backward(run.loss(model, batch), optimizer, delay_unscale=kind == "d")
            optimizer.step()
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")


@pytest.mark.parametrize("level", ["O0", "O3", "O4"])
def test_a_failed_pass_leaves_nothing_scaled_at_a_scale_of_one(run):
    model, optimizer = run.setup()
    with pytest.raises(KeyboardInterrupt), amp.scale_loss(run.loss(model), optimizer) as scaled:
        scaled.backward()
        raise KeyboardInterrupt
    left = run.grads(optimizer)
    assert_same(left, list(torch.autograd.grad(run.loss(model), list(model.parameters()))))


def test_a_pending_skip_outlives_a_failed_pass(run):
    model, optimizer = run.setup(loss_scale="dynamic")
    run.backward(steep(run.loss(model)), optimizer)
    failed_pass(run, model, optimizer)
    optimizer.step()
    assert_same(model.state_dict(), model.start)


@pytest.mark.parametrize("make", [sgd, rmsprop])
def test_an_exception_in_a_closure_leaves_the_optimizer_usable(make, like_float32):
    def script(run):
        model, optimizer = run.setup(make)

        def closure():
            with run.scale_loss(run.loss(model), optimizer) as scaled:
                scaled.backward()
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            optimizer.step(closure)
        run.overflow(model, optimizer)
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")


@pytest.mark.parametrize("misuse", ["step", "clip", "nest"])
def test_using_scaled_gradients_inside_the_block_is_refused(misuse, run):
    model, optimizer = run.setup(loss_scale="dynamic")
    with pytest.raises(RuntimeError, match="inside"), amp.scale_loss(run.loss(model), optimizer) as scaled:
        scaled.backward()
        if misuse == "step":
            optimizer.step()
        elif misuse == "clip":
            amp.clip_grad_norm_(optimizer, 1.0)
        else:
            run.backward(run.loss(model), optimizer)
    optimizer.step()
    assert_same(model.state_dict(), model.start)


@pytest.mark.parametrize("delayed", [False, True])
def test_giving_up_the_whole_step_with_the_models_zero_grad(delayed, like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.backward(run.loss(model, 0), optimizer, delay_unscale=delayed)
        failed_pass(run, model, optimizer, torch.OutOfMemoryError)
        model.zero_grad()
        run.backward(run.loss(model, 1), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")
