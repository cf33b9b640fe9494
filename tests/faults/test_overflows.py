"""Skipped steps: long runs of them, inside closures, and what `amp.status` says."""

import math

import pytest
import torch

import shim as amp
from shim.optimizers import FusedAdam
from tests.faults.runs import SCALE, Run, adamw, assert_near, assert_same, rmsprop, sgd, snapshot, steep

pytestmark = pytest.mark.parametrize("level", ["O1", "O2"])


def bad_steps(run, model, optimizer, spoil, count):
    for _ in range(count):
        optimizer.zero_grad()
        run.backward(spoil(run.loss(model)), optimizer)
        optimizer.step()
        amp.status(optimizer)  # so that a GPU's warning is not late


@pytest.mark.parametrize(
    ("spoil", "count", "cause"),
    [(lambda loss: loss * math.nan, 1200, "the loss itself is not finite"), (steep, 60, "the loss is finite")],
    ids=["loss", "gradient"],
)
def test_a_long_run_of_skips_is_explained_once_and_training_recovers(spoil, count, cause, like_float32):
    def script(run):
        model, optimizer = run.setup(adamw)
        run.train(model, optimizer)
        if not run.plain:
            before = [snapshot(model), snapshot(optimizer)]
            with pytest.warns(UserWarning, match=rf"{cause}.*0\.weight") as caught:
                bad_steps(run, model, optimizer, spoil, count)
            assert [warning.filename for warning in caught] == [__file__]
            assert_same([model.state_dict(), optimizer.state_dict()], before)
            assert amp.status(optimizer).loss_scale > 0
        if spoil is steep:  # the scale is at its floor, and one clean pass brings it back
            optimizer.zero_grad()
            run.backward(run.loss(model), optimizer)
        run.train(model, optimizer, range(3, 6))
        return run.moved(model)

    like_float32(script)


def test_the_warning_comes_without_anyone_asking_for_the_status(run):
    model, optimizer = run.setup()
    with pytest.warns(UserWarning, match="steps in a row were skipped") as caught:
        for _ in range(60):
            run.overflow(model, optimizer)
    assert len(caught) == 1


def test_the_scale_stops_at_min_loss_scale_and_steps_are_still_skipped(run):
    model, optimizer = run.setup(min_loss_scale=256)
    bad_steps(run, model, optimizer, steep, 5)
    assert amp.status(optimizer) == amp.Status(256.0, 0, 5, True)
    assert_same(model.state_dict(), model.start)


@pytest.mark.parametrize("make", [sgd, rmsprop, FusedAdam])
def test_status_and_messages_follow_every_step(make, run, capsys):
    model, optimizer = run.setup(make, verbosity=1)
    capsys.readouterr()
    assert amp.status(optimizer) == amp.Status(SCALE, 0, 0, False)
    run.train(model, optimizer, [0])
    run.overflow(model, optimizer)
    assert amp.status(optimizer) == amp.Status(SCALE / 2, 1, 1, True)
    run.train(model, optimizer, [0])
    assert amp.status(optimizer) == amp.Status(SCALE / 2, 2, 1, False)
    assert capsys.readouterr().out == "Gradient overflow.  Skipping step, loss scaler 0 reducing loss scale to 512.0\n"


def test_each_loss_has_its_own_status(run):
    model, optimizer = run.setup(num_losses=2)
    run.backward(steep(run.loss(model)), optimizer, loss_id=1)
    run.backward(run.loss(model), optimizer, loss_id=0)
    optimizer.step()
    assert [amp.status(optimizer, i) for i in (0, 1)] == [amp.Status(scale, 0, 1, True) for scale in (SCALE, SCALE / 2)]


@pytest.mark.parametrize("make", [sgd, adamw, rmsprop])
def test_a_lightning_style_closure_with_an_overflow(make, like_float32):
    def script(run):
        model, optimizer = run.setup(make)
        for batch in (0, 2, 3) if run.plain else range(4):
            losses = []

            def closure(batch=batch, losses=losses):
                losses.append(run.loss(model, batch))
                optimizer.zero_grad()
                run.backward(steep(losses[0]) if batch == 1 else losses[0], optimizer)
                return losses[0]

            returned = optimizer.step(closure=closure) if batch % 2 else optimizer.step(closure)
            assert len(losses) == 1 and returned is losses[0]
        return run.moved(model)

    like_float32(script)


def lbfgs_step(run, model, optimizer, overflow_at=None):
    calls = []

    def closure():
        optimizer.zero_grad()
        loss = run.loss(model)
        run.backward(steep(loss) if len(calls) == overflow_at else loss, optimizer)
        calls.append(loss)
        return loss

    return optimizer.step(closure)


@pytest.mark.parametrize("overflow_at", [0, 1, 2])
@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_undoes_a_step_with_an_overflow_and_converges(search, overflow_at, run):
    def start(run):
        options = dict(lr=1 if search else 0.5, max_iter=4, line_search_fn=search)
        return run.setup(lambda params: torch.optim.LBFGS(params, **options), lambda: torch.nn.Linear(6, 3))

    plain = Run(None, run.device)
    reference, its_optimizer = start(plain)
    for _ in range(5):
        lbfgs_step(plain, reference, its_optimizer)
    best = plain.loss(reference)

    model, optimizer = start(run)
    lbfgs_step(run, model, optimizer)
    before = [snapshot(model), snapshot(optimizer)]
    assert lbfgs_step(run, model, optimizer, overflow_at).isfinite()
    assert_same([model.state_dict(), optimizer.state_dict()], before)
    assert amp.status(optimizer) == amp.Status(SCALE / 2, 1, 1, True)
    for _ in range(4):
        lbfgs_step(run, model, optimizer)
    assert_near(run.loss(model), best, 1e-2)


class SharpnessAware(torch.optim.SGD):
    """Evaluates its closure twice, the second time at moved weights."""

    def step(self, closure):
        params = self.param_groups[0]["params"]
        loss = closure()
        offsets = [0.5 * param.grad for param in params]
        for param, offset in zip(params, offsets, strict=True):
            param.data.add_(offset)
        closure()
        for param, offset in zip(params, offsets, strict=True):
            param.data.sub_(offset)
        super().step()
        return loss


def test_an_optimizer_that_moves_the_weights_between_evaluations(like_float32):
    def script(run):
        model, optimizer = run.setup(lambda params: SharpnessAware(params, lr=0.1))
        lbfgs_step(run, model, optimizer)
        if not run.plain:
            lbfgs_step(run, model, optimizer, overflow_at=1)
        lbfgs_step(run, model, optimizer)
        return run.moved(model)

    like_float32(script)
