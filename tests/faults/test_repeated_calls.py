"""Calling `initialize` again."""

import gc
import sys
import traceback
import weakref

import pytest
import torch
from torch import nn

import shim as amp
from tests.faults.runs import SCALE, Run, adamw, assert_same, sgd, snapshot

dynamic_levels = pytest.mark.parametrize("level", ["O1", "O2"])


class Gauge(nn.Linear):
    def forward(self, x):
        self.depth = sum(1 for _ in traceback.walk_stack(sys._getframe()))
        return super().forward(x)


@dynamic_levels
def test_200_folds_take_flat_memory_and_call_depth(run):
    def fold():
        model, optimizer = run.setup(adamw, lambda: Gauge(6, 3))
        run.train(model, optimizer, [0])
        return model.depth, model.weight.tolist()

    def census():
        gc.collect()
        return len(gc.get_objects()), torch.cuda.memory_allocated() if run.device == "cuda" else 0

    for _ in range(5):
        first = fold()
    objects, memory = census()
    for _ in range(200):
        assert fold() == first
    objects_after, memory_after = census()
    assert objects_after - objects < 100  # one object a fold would be 200
    assert memory_after <= memory


def test_nothing_keeps_a_model_or_optimizer_alive(run):
    model, optimizer = run.setup(adamw, loss_scale="dynamic")
    run.train(model, optimizer)
    run.overflow(model, optimizer)
    run.backward(run.loss(model), optimizer, model=model, delay_unscale=True)
    references = list(map(weakref.ref, [model, optimizer, *model.parameters(), *amp.master_params(optimizer)]))
    del model, optimizer
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


@dynamic_levels
def test_optimizers_that_have_had_no_pass_move_to_a_new_ones_scalers(run):
    (generator, first), (critic, second) = run.setup(), run.setup(seed=1)
    run.overflow(generator, first)
    run.train(critic, second, [0])
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": SCALE / 2, "unskipped": 1}}
    assert (amp.status(first), amp.status(second)) == (
        amp.Status(SCALE / 2, 0, 1, True),
        amp.Status(SCALE / 2, 1, 0, False),
    )


@dynamic_levels
def test_an_optimizer_in_training_keeps_its_scale_and_its_next_pass_is_what_gets_saved(run):
    generator, first = run.setup()
    run.overflow(generator, first)
    _, second = run.setup(seed=1)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": SCALE, "unskipped": 0}}
    run.overflow(generator, first)
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": SCALE / 4, "unskipped": 0}}
    assert (amp.status(first).loss_scale, amp.status(second).loss_scale) == (SCALE / 4, SCALE)


@pytest.mark.parametrize("other", ["O0", "O2", "O3", "O5"])
@dynamic_levels
def test_an_earlier_optimizer_with_other_settings_keeps_them(other, like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        run.setup(seed=1, opt_level=other, loss_scale=8.0)
        run.overflow(model, optimizer)
        run.train(model, optimizer)
        if not run.plain:
            assert amp.status(optimizer) == amp.Status(SCALE / 2, 6, 1, False)
            assert amp.state_dict() == {"loss_scaler0": {"loss_scale": SCALE / 2, "unskipped": 3}}
        return run.moved(model)

    like_float32(script)


def test_initializing_another_pair_in_the_middle_of_a_step(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.overflow(model, optimizer)
        optimizer.zero_grad()
        run.backward(run.loss(model, 0), optimizer)
        run.backward(run.loss(model, 1), optimizer, delay_unscale=True)
        run.setup(seed=1)  # the scale goes back up
        run.backward(run.loss(model, 2), optimizer)
        optimizer.step()
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")


@dynamic_levels
def test_a_call_without_optimizers_leaves_the_scalers_alone_and_is_quiet(run, capsys):
    model, optimizer = run.setup(verbosity=1)
    run.overflow(model, optimizer)
    amp.status(optimizer)
    assert capsys.readouterr().out.count("Selected optimization level") == 1
    state, teacher = amp.state_dict(), run.model(seed=1)
    assert amp.initialize(teacher, opt_level=run.level) is teacher
    assert teacher[0].weight.dtype == model[0].weight.dtype
    assert amp.state_dict() == state
    assert capsys.readouterr().out == ""


def test_the_same_pair_again_changes_nothing(run):
    results = []
    for again in (False, True):
        model, optimizer = run.setup(adamw, loss_scale="dynamic")
        run.overflow(model, optimizer)
        for batch in range(3):
            optimizer.zero_grad()
            run.backward(run.loss(model, batch), optimizer)
            if again:
                run.initialize(model, optimizer, loss_scale="dynamic")
            optimizer.step()
        results.append([model.state_dict(), optimizer.state_dict(), amp.state_dict(), amp.status(optimizer)])
    assert_same(*results)


def test_a_new_optimizer_picks_up_the_masters(run):
    model, optimizer = run.setup()
    run.train(model, optimizer)
    masters = [master.detach().clone() for master in amp.master_params(optimizer)]
    optimizer = adamw(model.parameters())
    run.initialize(model, optimizer)
    assert_same(list(amp.master_params(optimizer)), masters)


@pytest.mark.parametrize("keep_first", [False, True])
def test_changing_optimizer_mid_run(keep_first, like_float32):
    def script(run):
        model, first = run.setup()
        run.train(model, first)
        first = first if keep_first else None
        second = adamw(model.parameters())
        run.initialize(model, second)
        for batch in range(3):
            model.zero_grad()
            run.backward(run.loss(model, batch), second)
            second.step()
        return run.moved(model)

    like_float32(script)


def test_an_optimizer_that_comes_after_its_model_starts_from_unrounded_weights(run):
    model = run.model()
    run.initialize(model)
    optimizer = sgd(model.parameters())
    run.initialize(model, optimizer)
    assert_same(list(amp.master_params(optimizer)), list(model.start.values()))


@pytest.mark.parametrize(
    "other", [{"opt_level": "O1"}, {"loss_scale": 4.0}, {"num_losses": 2}, {"master_weights": False}], ids=str
)
def test_other_settings_are_refused_and_change_nothing(other, device):
    run = Run("O2", device)
    model, optimizer = run.setup()
    run.train(model, optimizer)
    bystander, before = run.model(seed=1), [snapshot(model), amp.state_dict()]
    with pytest.raises(RuntimeError, match="already initialized with other settings"):
        run.initialize([bystander, model], optimizer, **other)
    assert_same([model.state_dict(), amp.state_dict()], before)
    assert bystander[0].weight.dtype == bystander(run.random(0, 2, 6)).dtype == torch.float32


def test_enabled_false_is_plain_torch_beside_a_mixed_pair(device):
    plain, mixed, off = Run(None, device), Run("O2", device), Run("O2", device, enabled=False)
    pairs = [run.setup() for run in (plain, mixed, off)]
    amp.load_state_dict(amp.state_dict())
    mixed.overflow(*pairs[1])
    plain.train(*pairs[0])
    off.train(*pairs[2])
    assert_same(pairs[2][0].state_dict(), pairs[0][0].state_dict())
    assert amp.status(pairs[1][1]) == amp.Status(SCALE / 2, 0, 1, True)


def test_a_head_that_was_replaced_since_the_first_call_is_prepared(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        model[2] = run.model(seed=1)[2]
        optimizer = sgd(model.parameters())
        run.initialize(model, optimizer)
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script)


@pytest.mark.parametrize("level", ["O0", "O2"])
def test_a_layer_that_the_script_has_widened_stays_so(run):
    model, _ = run.setup()
    model[2].double()
    run.initialize(model)
    assert model[2].weight.dtype == torch.float64


def test_a_step_that_has_outlived_its_optimizer_says_so(run):
    step = run.setup()[1].step
    gc.collect()
    with pytest.raises(ReferenceError, match="Keep the optimizer itself"):
        step()
