"""Independent trainings in threads, as in a threaded sweep."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import shim as amp
from tests.faults.runs import SCALE, assert_same, rmsprop, sgd, snapshot, steep

pytestmark = pytest.mark.parametrize("level", ["O1", "O2"])


def in_threads(*jobs):
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


@pytest.mark.parametrize("make", [sgd, rmsprop])
def test_an_overflow_stays_in_its_thread_though_the_scale_is_shared(make, run):
    run.options["cast_model_outputs"] = torch.float32  # a thread that did not call `initialize` casts no loss
    pairs = [run.setup(make, seed=seed, min_loss_scale=SCALE) for seed in (0, 1)]
    alone, start, barrier = run.setup(make, loss_scale=SCALE), snapshot(pairs[1][0]), Barrier(2, timeout=60)
    run.train(*alone, range(6))

    def train(model, optimizer, spoil):
        for batch in range(6):
            optimizer.zero_grad()
            with amp.scale_loss(spoil(run.loss(model, batch)), optimizer) as scaled:
                scaled.backward()
                barrier.wait()
            barrier.wait()
            optimizer.step()

    in_threads(lambda: train(*pairs[0], lambda loss: loss), lambda: train(*pairs[1], steep))
    assert_same(snapshot(pairs[0][0]), snapshot(alone[0]))
    assert_same(snapshot(pairs[1][0]), start)


def test_each_thread_saves_its_own_scale(run):
    models, barrier = [run.model(seed=seed) for seed in (0, 1)], Barrier(2, timeout=60)

    def train(model, overflows):
        optimizer = sgd(model.parameters())
        run.initialize(model, optimizer)
        barrier.wait()
        for _ in range(overflows):
            run.overflow(model, optimizer)
        barrier.wait()
        return amp.state_dict()["loss_scaler0"]["loss_scale"]

    assert in_threads(lambda: train(models[0], 1), lambda: train(models[1], 3)) == [SCALE / 2, SCALE / 8]


def test_rounds_that_each_have_a_thread_do_not_stall(run):
    def train():
        model, optimizer = run.setup(max_loss_scale=2.0**24)
        run.backward(run.loss(model) * 200, optimizer)  # overflows above a scale of 2**8
        optimizer.step()
        return amp.status(optimizer).steps_taken

    assert [in_threads(train) for _ in range(14)][-1] == [1]
