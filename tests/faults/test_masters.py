"""Masters stand for their weights: in digits, in freezing and in attributes."""

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import shim as amp
from tests.faults.runs import assert_same, snapshot

with_masters = pytest.mark.parametrize("level", ["O2", "O5"])
RETURNS = {
    "subtract": lambda param, nudge, kept: param.detach().sub_(nudge),
    "subtract-data": lambda param, nudge, kept: param.data.sub_(nudge),
    "copy": lambda param, nudge, kept: param.detach().copy_(kept),
    "assign": lambda param, nudge, kept: setattr(param, "data", kept),
}


@with_masters
@pytest.mark.parametrize("back", RETURNS)
def test_sharpness_aware_training_keeps_updates_far_below_half_precision(back, like_float32):
    def script(run):
        model, optimizer = run.setup(lambda params: Adam(params, 1e-5, eps=0.05))
        for batch in range(12):
            run.backward(run.loss(model, batch), optimizer)
            rows = [(p, 0.004 * run.random(batch, *p.shape).to(p), p.detach().clone()) for p in model.parameters()]
            for param, nudge, _ in rows:
                (param.data if back == "subtract-data" else param.detach()).add_(nudge)
            optimizer.zero_grad()
            run.backward(run.loss(model, batch), optimizer)
            for row in rows:
                RETURNS[back](*row)
            optimizer.step()
            optimizer.zero_grad()
        return run.moved(model)

    like_float32(script)


def test_an_edit_of_the_masters_survives_a_weight_that_is_put_back(like_float32):
    def script(run):
        model, optimizer = run.setup()
        for batch in range(4):
            optimizer.zero_grad()
            run.backward(run.loss(model, batch), optimizer)
            kept = model[0].weight.data.clone()
            model[0].weight.data.add_(0.01)
            run.backward(run.loss(model, batch), optimizer)
            model[0].weight.data = kept
            for param in optimizer.param_groups[0]["params"]:
                param.data.mul_(0.9)
            optimizer.step()
        return run.moved(model)

    like_float32(script)


@pytest.mark.parametrize("by_method", [True, False])
def test_freezing_and_unfreezing_through_the_optimizers_groups(by_method, like_float32):
    def script(run):
        model, optimizer = run.setup()
        moved = []
        for trainable in (False, True):
            for param in optimizer.param_groups[0]["params"][:2]:
                param.requires_grad_(trainable) if by_method else setattr(param, "requires_grad", trainable)
            run.train(model, optimizer)
            moved.append(run.moved(model))
        return moved

    like_float32(script)


def test_an_optimizer_finds_a_parameters_own_attributes(like_float32):
    class PerParameterRate(SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data.sub_(param.grad, alpha=0.1 * getattr(param, "lr_scale", 1.0))

    def script(run):
        model = run.model()
        model[0].weight.lr_scale = 3.0
        optimizer = PerParameterRate(model.parameters(), 0.1)
        run.initialize(model, optimizer)
        model[2].weight.lr_scale = 0.0
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script)


@with_masters
def test_resume_is_exact_after_a_parametrization_is_added(run):
    def build():
        model, optimizer = run.setup()
        nn.utils.parametrize.register_parametrization(model[0], "weight", nn.Tanh())
        return model, optimizer

    first, second = build(), build()
    run.train(*first)
    for saver, loader in zip(first, second, strict=True):
        loader.load_state_dict(snapshot(saver))
    for pair in (first, second):
        run.train(*pair)
    assert_same(run.params(second[1]), run.params(first[1]))


@with_masters
def test_a_lasting_edit_through_data_is_undone_with_one_warning(run):
    (model, optimizer), untouched = run.setup(), run.setup()
    with pytest.warns(UserWarning, match=r"2\.weight.*amp\.weights_to_masters.*amp\.masters_to_weights") as said:
        for batch in range(6):
            optimizer.zero_grad()
            run.backward(run.loss(model, batch), optimizer)
            model[2].weight.data.clamp_(-0.1, 0.1)
            optimizer.step()
            amp.status(optimizer)  # on a GPU, lets the answer arrive
    run.train(*untouched, range(6))
    assert len(said) == 1
    assert_same(snapshot(model), snapshot(untouched[0]))


def test_named_master_params_have_the_true_gradients(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.backward(run.loss(model), optimizer)
        named = model.named_parameters() if run.plain else amp.named_master_params(model)
        return {name: (param.detach(), param.grad) for name, param in named}

    like_float32(script)
    with pytest.raises(TypeError, match="takes a model, not SGD"):
        amp.named_master_params(SGD([torch.ones(1)], 1.0))


@pytest.mark.parametrize("level", ["O2"])
def test_a_small_lasting_edit_counts_however_many_calls_make_it(like_float32):
    def script(run):
        model, optimizer = run.setup(lambda params: SGD(params, 0.0))
        for batch in range(20):
            run.train(model, optimizer, [batch])
            for param in model.parameters():
                param.detach().mul_(0.999).clamp_(-5, 5)
        return {name: value / model.start[name] for name, value in model.state_dict().items()}

    like_float32(script)


@pytest.mark.parametrize("level", ["O2"])
@pytest.mark.parametrize("overflows", [False, True])
def test_the_model_runs_with_a_perturbation_of_the_masters(overflows, like_float32):
    def script(run):
        model, optimizer = run.setup()
        for batch in range(4):
            is_bad = overflows and batch == 1
            if not (is_bad and run.plain):
                run.backward(run.loss(model, batch) * (torch.nan if is_bad else 1), optimizer)
                kept = [(param, param.data.clone()) for param in optimizer.param_groups[0]["params"]]
                for param, _ in kept:
                    param.detach().add_(param.grad, alpha=0.5)
                optimizer.zero_grad()
                run.backward(run.loss(model, batch), optimizer)
                for param, value in kept:
                    param.data = value
                optimizer.step()
                optimizer.zero_grad()
        return run.moved(model)

    like_float32(script)


@with_masters
def test_weights_that_are_swapped_out_for_evaluation_keep_their_digits(run):
    (model, optimizer), untouched = run.setup(), run.setup()
    for pair in ((model, optimizer), untouched):
        run.train(*pair)
    kept = [param.detach().clone() for param in model.parameters()]
    for param in model.parameters():
        param.detach().mul_(0.9)
    assert torch.equal(run.params(optimizer)[0], model[0].weight.float())
    for param, value in zip(model.parameters(), kept, strict=True):
        param.detach().copy_(value)
    assert_same(run.params(optimizer), run.params(untouched[1]))


@with_masters
def test_a_master_is_frozen_as_soon_as_its_weight_is(run):
    model, optimizer = run.setup()
    model[0].requires_grad_(False)
    assert [param.requires_grad for param in optimizer.param_groups[0]["params"]] == [False, False, True, True]
