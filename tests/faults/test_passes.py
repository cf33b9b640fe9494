"""`scale_loss`'s options, and `amp.grad`."""

import copy

import pytest
import torch

import shim as amp
from tests.faults.runs import SCALE, assert_near, assert_same, sgd, steep


@pytest.mark.parametrize("scale", ["dynamic", 1.0, 128.0])
@pytest.mark.parametrize("delays", ["---", "dd-", "-d-"])
def test_passes_add_up(delays, scale, like_float32):
    def script(run):
        model, optimizer = run.setup()
        for _ in range(2):
            model.zero_grad()
            for batch, delay in enumerate(delays):
                run.backward(run.loss(model, batch), optimizer, delay_unscale=delay == "d")
            grads = run.grads(optimizer)
            optimizer.step()
        return grads, run.moved(model)

    like_float32(script, loss_scale=scale)


def test_delayed_gradients_follow_a_change_of_scaler(like_float32):
    def script(run):
        model, optimizer = run.setup(num_losses=2)
        run.overflow(model, optimizer)  # the two scales now differ
        optimizer.zero_grad()
        run.backward(run.loss(model, 0), optimizer, loss_id=0, delay_unscale=True)
        run.backward(run.loss(model, 1), optimizer, loss_id=1)
        return run.grads(optimizer)

    like_float32(script, loss_scale="dynamic")


def test_a_step_after_a_delayed_pass_is_refused_and_loses_nothing(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.backward(run.loss(model, 0), optimizer, delay_unscale=True)
        if not run.plain:
            with pytest.raises(RuntimeError, match="delay_unscale=False"):
                optimizer.step()
        run.backward(run.loss(model, 1), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")


def test_an_overflow_in_a_delayed_pass_skips_the_step(run):
    model, optimizer = run.setup(loss_scale="dynamic")
    run.backward(steep(run.loss(model)), optimizer, delay_unscale=True)
    run.backward(run.loss(model), optimizer)
    optimizer.step()
    assert amp.status(optimizer) == amp.Status(SCALE / 2, 0, 1, True)
    assert_same(model.state_dict(), model.start)


def test_retain_graph_and_a_pass_that_reaches_no_parameter(like_float32):
    def script(run):
        model, optimizer = run.setup()
        loss = run.loss(model)
        for _ in range(2):
            with run.scale_loss(loss, optimizer) as scaled:
                scaled.backward(retain_graph=True)
        run.backward(run.random(0, 2).requires_grad_().sum(), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")


def test_create_graph_leaves_differentiable_gradients(like_float32):
    def script(run):
        model, optimizer = run.setup()
        with run.scale_loss(run.loss(model), optimizer) as scaled:
            grads = torch.autograd.grad(scaled, list(model.parameters()), create_graph=True)
            for param, grad in zip(model.parameters(), grads, strict=True):
                param.grad = grad  # as backward(create_graph=True) does, without its warning
        squares = sum(param.grad.square().sum() for param in run.params(optimizer))
        return torch.autograd.grad(squares, list(model.parameters()))

    like_float32(script, loss_scale=8.0)


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_model_unscales_a_model_that_no_optimizer_owns(with_optimizer, like_float32):
    def script(run):
        model, optimizer = run.setup()
        twin = run.model(seed=1)
        run.initialize(twin)
        for batch in range(2):
            loss = run.loss(twin, batch) + (run.loss(model, batch) if with_optimizer else 0)
            run.backward(loss, optimizer if with_optimizer else [], model=twin)
        return [param.grad for param in twin.parameters()], run.grads(optimizer)

    like_float32(script, loss_scale="dynamic")


def test_model_that_the_optimizer_owns_is_unscaled_once(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.backward(run.loss(model), optimizer, model=model)
        optimizer.step()
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")


def test_an_overflow_in_the_unowned_model_skips_the_optimizer(run):
    model, optimizer = run.setup(loss_scale="dynamic")
    twin = copy.deepcopy(model)
    run.backward(steep(run.loss(twin)) + run.loss(model), optimizer, model=twin)
    optimizer.step()
    assert amp.status(optimizer) == amp.Status(SCALE / 2, 0, 1, True)


@pytest.mark.parametrize("of", ["weights", "masters"])
def test_grad_keeps_gradients_that_float16_would_lose(of, like_float32):
    def script(run):
        model, optimizer = run.setup(max_loss_scale=2.0**24)
        inputs = list(model.parameters()) if of == "weights" else run.params(optimizer)
        unused = run.random(0, 2).requires_grad_()
        grads = run.grad(1e-7 * run.loss(model), [*inputs, unused], optimizer, allow_unused=True)
        assert run.grads(optimizer) == [None] * 4
        return grads

    like_float32(script, loss_scale=2.0**24)


def test_grad_takes_the_options_of_autograd(like_float32):
    def script(run):
        model, _ = run.setup()
        x = run.random(0, 16, 6).requires_grad_()
        return run.grad(model(x), x, grad_outputs=run.random(1, 16, 3))

    like_float32(script, loss_scale="dynamic")


def test_an_overflow_in_grad_skips_only_the_optimizers_named(run):
    model = run.model()
    named, other = sgd(model[0].parameters()), sgd(model[2].parameters())
    run.initialize(model, [named, other], loss_scale="dynamic")
    run.backward(run.loss(model), [named, other])
    expected = [-0.1 * grad for grad in run.grads(other)]
    (grad,) = amp.grad(steep(run.loss(model)), model[0].weight, named)
    assert not grad.isfinite().all()
    named.step()
    other.step()
    assert_near(list(run.moved(model).values()), [torch.zeros_like(p) for p in model[0].parameters()] + expected, 1e-4)
    assert amp.status(named) == amp.Status(SCALE / 2, 0, 1, True)
