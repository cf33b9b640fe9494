"""`step` behaves as it does without shim, whoever has patched, wrapped or copied it."""

import copy
import functools
import pickle

import pytest
import torch
from torch.optim import SGD

import shim as amp
from tests.faults.runs import Lookahead, assert_same, sgd, snapshot


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_a_patch_of_the_class_runs(early, named, like_float32, monkeypatch):
    own = SGD([torch.ones(1)], 1.0).__class__.step

    def halved(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.grad.mul_(0.5)
        return own(self, closure)

    def script(run):
        patched = functools.wraps(own)(halved) if named else halved
        monkeypatch.setattr(SGD, "step", patched if early else own)
        model, optimizer = run.setup()
        monkeypatch.setattr(SGD, "step", patched)
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script)


def test_any_arguments_reach_step_and_its_closure(like_float32):
    class Searching(SGD):
        def step(self, model, evaluate, *, record, caller):
            assert list(model.parameters())
            loss = evaluate(1, batch=record)
            super().step()
            return loss, caller

    def script(run):
        model, optimizer = run.setup(lambda params: Searching(params, 0.1))

        def evaluate(factor, batch):
            run.backward(loss := factor * run.loss(model, batch), optimizer)
            return loss

        return optimizer.step(model, evaluate, record=2, caller="me"), run.moved(model)

    like_float32(script)


@pytest.mark.parametrize("wrapper", [amp.parallel.LARC.LARC, Lookahead])
@pytest.mark.parametrize("copier", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copied_wrapper_trains_its_own_model(copier, wrapper, run, monkeypatch):
    monkeypatch.setattr(Lookahead, "__getstate__", lambda self: vars(self), raising=False)
    monkeypatch.setattr(Lookahead, "__setstate__", lambda self, state: vars(self).update(state))
    model, optimizer = run.setup(lambda params: wrapper(sgd(params)))
    run.train(model, optimizer, range(2))
    before, (twin, twins_optimizer) = snapshot(model), copier((model, optimizer))
    run.initialize(twin, twins_optimizer)
    run.train(twin, twins_optimizer)
    assert_same(snapshot(model), before)
    run.train(model, optimizer)
    assert_same(snapshot(twin), snapshot(model))


@pytest.mark.parametrize("then", ["retry", "go on"])
def test_an_exception_in_step_leaves_no_stale_gradient(then, like_float32):
    class Failing(SGD):
        fails = True

        def step(self):
            if self.fails:
                self.fails = False
                raise MemoryError
            super().step()

    def script(run):
        model, optimizer = run.setup(lambda params: Failing(params, 0.1))
        run.backward(run.loss(model), optimizer)
        with pytest.raises(MemoryError):
            optimizer.step()
        if then == "go on":
            model.zero_grad()
            run.backward(run.loss(model, 1), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_going_back_to_a_checkpoint_forgets_the_overflow(like_float32):
    def script(run):
        model, optimizer = run.setup()
        saved = [(owner, snapshot(owner)) for owner in (model, optimizer, *([] if run.plain else [amp]))]
        run.backward(run.loss(model) * torch.nan, optimizer)
        for owner, state in saved:
            owner.load_state_dict(state)
        run.train(model, optimizer, [0])
        return run.moved(model)

    like_float32(script)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_step_that_is_refused_as_too_early_loses_no_pass(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.backward(run.loss(model), optimizer)
        run.backward(run.loss(model, 1), optimizer, delay_unscale=True)
        if not run.plain:
            with pytest.raises(RuntimeError, match="still scaled"):
                optimizer.step()
        run.backward(run.loss(model, 2), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script)
