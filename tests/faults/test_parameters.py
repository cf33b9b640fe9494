"""Parameters that are frozen, shared, edited or laid out differently."""

import pytest
import torch
from torch import nn

import shim as amp
from shim.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD
from tests.faults.runs import adamw, assert_near, assert_same, rmsprop, sgd, snapshot, steep

optimizers = pytest.mark.parametrize("make", [sgd, adamw, rmsprop])


@optimizers
@pytest.mark.parametrize("joins", ["at the start", "by add_param_group", "by appending"])
def test_a_layer_unfrozen_later_trains(joins, make, like_float32):
    def script(run):
        model = run.model()
        model[0].requires_grad_(False)
        optimizer = make((model if joins == "at the start" else model[2]).parameters())
        run.initialize(model, optimizer)
        run.train(model, optimizer)
        model[0].requires_grad_(True)
        if joins == "by add_param_group":
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.02})
        elif joins == "by appending":
            optimizer.param_groups[0]["params"] += model[0].parameters()
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script)


@optimizers
def test_a_layer_frozen_for_a_while_stands_still(make, like_float32):
    def script(run):
        model, optimizer = run.setup(make)
        run.train(model, optimizer)
        before = snapshot(model[0].requires_grad_(False))
        run.train(model, optimizer)
        assert_same(model[0].requires_grad_(True).state_dict(), before)
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script)


def test_a_layer_frozen_between_backward_and_step_still_takes_that_step(like_float32):
    def script(run):
        model, optimizer = run.setup(rmsprop)
        run.backward(run.loss(model), optimizer)
        model.requires_grad_(False)
        optimizer.step()
        return run.moved(model)

    like_float32(script)


def sharing(run, apart=False):
    model = run.model()
    pair = [sgd(model.parameters()), adamw(model[2].parameters())]
    for optimizers in pair if apart else [pair]:
        run.initialize(model, optimizers)
    return model, pair


@pytest.mark.parametrize("apart", [False, True], ids=["one call", "two calls"])
@pytest.mark.parametrize("zeroing", ["model", "optimizers"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_parameter_in_two_optimizers_is_unscaled_once_and_stepped_twice(order, zeroing, apart, like_float32):
    def script(run):
        model, pair = sharing(run, apart)
        assert run.params(pair[0])[2] is run.params(pair[1])[0]
        for batch in range(3):
            for holder in [model] if zeroing == "model" else pair:
                holder.zero_grad()
            run.backward(run.loss(model, batch), pair)
            run.backward(run.loss(model, batch + 3), pair)
            for optimizer in pair[::order]:
                optimizer.step()
        return run.moved(model)

    like_float32(script)


def test_optimizers_that_share_a_parameter_take_turns(like_float32):
    def script(run):
        model, pair = sharing(run)
        for batch in range(4):
            model.zero_grad()
            run.backward(run.loss(model, batch), pair[batch % 2])
            pair[batch % 2].step()
        return run.moved(model)

    like_float32(script)


def test_an_overflow_skips_both_optimizers_of_a_shared_parameter(run):
    run.options["loss_scale"] = "dynamic"
    model, pair = sharing(run)
    run.backward(steep(run.loss(model)), pair)
    for optimizer in pair:
        optimizer.step()
    assert_same(model.state_dict(), model.start)


def test_a_shared_parameter_is_safe_from_an_overflow_in_the_other_optimizers_block(run):
    run.options["loss_scale"] = "dynamic"
    model, pair = sharing(run)
    run.backward(run.loss(model), pair[1])
    run.backward(steep(run.loss(model)), pair[0])
    for optimizer in pair:
        optimizer.step()
    assert all(param.isfinite().all() for param in model.parameters())


def test_a_generator_and_its_critic(like_float32):
    def script(run):
        generator, critic = run.model(lambda: nn.Linear(6, 6), seed=1), run.model()
        pair = [sgd(generator.parameters()), sgd(critic.parameters())]
        run.initialize([generator, critic], pair, num_losses=2)
        for batch in range(3):
            fake = generator(run.random(batch, 16, 6))
            for loss_id, (model, x) in enumerate([(critic, fake.detach()), (generator, fake)]):
                model.zero_grad()
                run.backward(run.error(critic(x), batch), pair[1 - loss_id], loss_id=loss_id)
                pair[1 - loss_id].step()
        return run.moved(generator), run.moved(critic)

    like_float32(script)


@optimizers
@pytest.mark.parametrize("how", ["no_grad", "init", "data", "assigned data", "masters"])
def test_an_edit_of_the_weights_counts(how, make, like_float32):
    def script(run):
        model, optimizer = run.setup(make)
        run.train(model, optimizer)
        weight = model[0].weight
        if how == "no_grad":
            with torch.no_grad():
                weight[:4].clamp_(-0.05, 0.05)
        elif how == "init":
            nn.init.constant_(weight, 0.125)
        elif how == "assigned data":
            weight.data = weight.data * 0.5
        else:
            (weight if how == "data" else run.params(optimizer)[0]).data.mul_(0.5)
        if not run.plain and how not in ("no_grad", "init"):
            (amp.masters_to_weights if how == "masters" else amp.weights_to_masters)(optimizer)
        output = model(run.random(0, 16, 6))
        run.train(model, optimizer)
        return output, run.moved(model)

    like_float32(script)


def test_an_edit_through_data_before_the_first_pass_needs_no_call(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.params(optimizer)
        model[0].weight.data.fill_(0.125)
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script)


def test_an_edit_leaves_the_other_elements_their_precision(run):
    model, optimizer = run.setup()
    run.train(model, optimizer)
    expected = next(amp.master_params(optimizer)).detach().clone()
    with torch.no_grad():
        model[0].weight[0] = expected[0] = 0
    assert_same(next(amp.master_params(optimizer)), expected)


@pytest.mark.parametrize("reloaded", [False, True])
def test_state_is_found_by_the_models_parameter(reloaded, like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        if reloaded:
            optimizer.load_state_dict(snapshot(optimizer))
        assert all(param in optimizer.state for param in model.parameters())
        momenta = [optimizer.state[param]["momentum_buffer"] for param in model.parameters()]
        return momenta, len(optimizer.state), list(optimizer.state_dict()["state"])

    like_float32(script)


@pytest.mark.parametrize("how", ["del", "pop", "assign"])
def test_state_is_reset_by_the_models_parameter(how, like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        for param in model[0].parameters():
            if how == "del":
                del optimizer.state[param]
            elif how == "pop":
                optimizer.state.pop(param, None)
            else:
                optimizer.state[param] = {}
        run.train(model, optimizer)
        return run.moved(model), sorted(optimizer.state_dict()["state"])

    like_float32(script)


LAYOUT_OPTIMIZERS = {
    "SGD": sgd,
    "AdamW": adamw,
    "FusedSGD": lambda params: FusedSGD(params, lr=0.1, momentum=0.9),
    **{kind.__name__: kind for kind in (FusedAdam, FusedLAMB, FusedNovoGrad, FusedAdagrad)},
}


@pytest.mark.parametrize("when", ["before initialize", "after initialize", "mid-run"])
@pytest.mark.parametrize("name", LAYOUT_OPTIMIZERS)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_channels_last_weight_with_a_contiguous_gradient(name, when, run):
    def script(when):
        model = run.model(lambda: nn.Conv2d(3, 4, 2, bias=False))
        optimizer = LAYOUT_OPTIMIZERS[name](model.parameters())
        for moment in ("before initialize", "after initialize", "mid-run"):
            if moment == when:
                model.to(memory_format=torch.channels_last)
            if moment == "before initialize":
                run.initialize(model, optimizer)
                continue
            optimizer.zero_grad()
            for batch in range(2):
                with amp.scale_loss(model.weight.sum(), optimizer):
                    model.weight.grad = (100 * run.random(batch, 4, 3, 2, 2)).to(model.weight.dtype)
            optimizer.step()
        assert model.weight.is_contiguous() == (when is None)
        assert next(amp.master_params(optimizer)).stride() == model.weight.stride()
        return run.moved(model)

    assert_near(script(when), script(None), 1e-4)  # norms add up in another order


def test_a_channels_last_network_trains(like_float32):
    def script(run):
        model = run.model(lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 3)))
        optimizer = sgd(model.parameters())
        if not run.plain:
            model.to(memory_format=torch.channels_last)
        run.initialize(model, optimizer)
        for batch in range(2):
            optimizer.zero_grad(set_to_none=False)
            run.backward(run.error(model(run.random(batch, 4, 3, 6, 6))), optimizer)
            optimizer.step()
        return run.moved(model)

    like_float32(script)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_a_model_moved_to_the_gpu_after_initialize(like_float32):
    def script(run):
        model = run.model().cpu()
        optimizer = sgd(model.parameters())
        run.initialize(model, optimizer)
        model.cuda()
        run.overflow(model, optimizer)
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")
