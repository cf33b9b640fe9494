"""Schedulers, wrappers, hooks and `zero_grad` work as in plain PyTorch. Any warning fails these tests."""

import pytest
import torch
from torch.optim import lr_scheduler

import shim as amp
from shim.parallel.LARC import LARC
from tests.faults.runs import SCALE, Lookahead, adamw, rmsprop, sgd

optimizers = pytest.mark.parametrize("make", [sgd, adamw, rmsprop])
either_time = pytest.mark.parametrize("early", [True, False], ids=["before initialize", "after initialize"])


def made(run, make, addition, early):
    model = run.model()
    optimizer = make(model.parameters())
    added = addition(optimizer) if early else None
    run.initialize(model, added if hasattr(added, "param_groups") else optimizer)
    return model, optimizer, added if early else addition(optimizer)


@optimizers
@either_time
def test_a_scheduler_is_quiet_even_if_the_first_step_is_skipped(make, early, like_float32):
    def script(run):
        model, optimizer, scheduler = made(run, make, lambda o: lr_scheduler.ExponentialLR(o, 0.5), early)
        optimizer.step() if run.plain else run.overflow(model, optimizer)
        for batch in range(3):
            scheduler.step()
            run.train(model, optimizer, [batch])
        return run.moved(model), scheduler.get_last_lr()

    like_float32(script, loss_scale="dynamic")


@either_time
def test_a_scheduler_that_also_cycles_the_momentum(early, like_float32):
    def script(run):
        model, optimizer, scheduler = made(run, sgd, lambda o: lr_scheduler.OneCycleLR(o, 0.2, total_steps=8), early)
        for batch in range(5):
            run.train(model, optimizer, [batch])
            scheduler.step()
        return run.moved(model)

    like_float32(script)


class Warmup:
    """A wrapper that is no `Optimizer`, and has no `param_groups` of its own."""

    def __init__(self, optimizer):
        self.optimizer, self.count = optimizer, 0

    def __getattr__(self, name):
        return getattr(self.optimizer, name)

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] = 0.01 * self.count
        self.optimizer.step()


@either_time
@pytest.mark.parametrize("wrapper", [Lookahead, LARC, Warmup, lambda o: Lookahead(LARC(o))], ids=[0, 1, 2, 3])
@pytest.mark.parametrize("make", [sgd, rmsprop])
def test_wrappers(make, wrapper, early, like_float32):
    def script(run):
        model, _, wrapped = made(run, make, wrapper, early)
        run.train(model, wrapped, range(4))
        return run.moved(model), model(run.random(0, 16, 6))

    like_float32(script)


@pytest.mark.parametrize(("wrapper", "early"), [(Lookahead, True), (LARC, True), (LARC, False)])
def test_a_wrapper_skips_with_its_optimizer(wrapper, early, like_float32):
    def script(run):
        model, _, wrapped = made(run, sgd, wrapper, early)
        run.train(model, wrapped, [0])
        run.overflow(model, wrapped)
        run.train(model, wrapped)
        assert run.plain or amp.status(wrapped) == amp.Status(SCALE / 2, 4, 1, False)
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")


def test_a_wrapper_that_shim_never_sees_needs_masters_to_weights(like_float32):
    def script(run):
        model, optimizer, wrapped = made(run, sgd, Lookahead, early=False)
        for batch in range(4):
            wrapped.zero_grad()
            run.backward(run.loss(model, batch), optimizer)
            wrapped.step()
            if not run.plain:
                amp.masters_to_weights(optimizer)
        return run.moved(model)

    like_float32(script)


@optimizers
@either_time
def test_step_hooks_run_once_a_step_and_their_edits_count(make, early, like_float32):
    def script(run):
        calls = []

        def before(optimizer, args, kwargs):
            calls.append("before")
            torch.nn.utils.clip_grad_norm_(run.params(optimizer), 0.5)

        def after(optimizer, args, kwargs):
            calls.append("after")
            optimizer.param_groups[0]["params"][0].data.mul_(0.9)

        model, optimizer, _ = made(
            run, make, lambda o: (o.register_step_pre_hook(before), o.register_step_post_hook(after)), early
        )
        run.train(model, optimizer)
        return calls, run.moved(model)

    like_float32(script)


@optimizers
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("holder", ["model", "optimizer"])
def test_zero_grad(holder, set_to_none, make, like_float32):
    def script(run):
        model, optimizer = run.setup(make)
        for batch in range(4):
            {"model": model, "optimizer": optimizer}[holder].zero_grad(set_to_none=set_to_none)
            assert all(p.grad is None if set_to_none or not batch else not p.grad.any() for p in model.parameters())
            run.backward(run.loss(model, batch), optimizer)
            optimizer.step()
            if batch == 1:
                run.overflow(model, optimizer)
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("delay", [False, True])
def test_zero_grad_discards_a_pass_that_was_never_stepped(set_to_none, delay, like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.backward(run.loss(model, 0), optimizer)
        run.backward(run.loss(model, 1), optimizer, delay_unscale=delay)
        optimizer.zero_grad(set_to_none=set_to_none)
        run.backward(run.loss(model, 2), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script)


STOCK = {
    "Adagrad": dict(eps=0.05, initial_accumulator_value=0.1),  # has state from its construction on
    "Adadelta": dict(eps=0.05, lr=0.1),
    "Adamax": dict(eps=0.05),
    "ASGD": {},
    "NAdam": dict(eps=0.05),
    "RAdam": dict(eps=0.05),
    "Adam": dict(eps=0.05, amsgrad=True),
    "AdamW": dict(eps=0.05, fused=True),
    "SGD": dict(lr=0.01, maximize=True, foreach=True),
}


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_torchs_other_optimizers_and_options(name, like_float32):
    def script(run):
        model, optimizer = run.setup(lambda params: getattr(torch.optim, name)(params, **STOCK[name]))
        for batch in range(3):
            run.overflow(model, optimizer)
            run.train(model, optimizer, [batch])
            optimizer.load_state_dict(optimizer.state_dict())
        return run.moved(model)

    like_float32(script)
