"""Second-order search: a new model for every batch, inner passes, and a finite-difference Hessian product."""

import functools
import gc
import weakref

import pytest
import torch

import shim as amp
from examples.darts.network import Network, Space
from examples.darts.search import ARCHITECTURE, WEIGHTS, Search, flatten

from .scenario import (
    FORMS,
    LEVELS,
    TINY,
    architecture_gradient,
    assert_agrees,
    cosine,
    full_size,
    resume,
    small,
)

every_level = pytest.mark.parametrize("level", LEVELS)
both_forms = pytest.mark.parametrize("form", FORMS)
INNER_PASSES = ("lookahead", "unrolled", "plus", "minus")


class BackwardSearch(Search):
    """Calls `backward` through the throw-away model, which no optimizer owns, and reads `.grad`."""

    def unrolled_gradients(self, unrolled, loss):
        with amp.scale_loss(loss, self.adam, loss_id=ARCHITECTURE, model=unrolled) as scaled_loss:
            scaled_loss.backward()
        return flatten(a.grad for a in unrolled.architecture()), flatten(w.grad for w in unrolled.weights())


KINDS = {"grad": Search, "backward": BackwardSearch}


def weight_state(search):
    momenta = [search.sgd.state[weight]["momentum_buffer"] for weight in search.model.weights()]
    return flatten([*search.model.weights(), *amp.master_params(search.sgd), *momenta])


def architecture_state(search):
    masters = list(amp.master_params(search.adam))
    moments = [search.adam.state[master][key] for master in masters for key in ("exp_avg", "exp_avg_sq")]
    return flatten([*search.model.architecture(), *masters, *moments])


def test_the_published_size_has_1401_tensors():
    with torch.device("meta"):
        model = Network(Space())
    assert len(model.weights() + model.architecture()) == 1401
    assert [cell.reduces for cell in model.cells] == [False, False, True, False, False, True, False, False]


@both_forms
@every_level
def test_first_order_gradient(level, form, device):
    start = small(device)
    assert_agrees(architecture_gradient(resume(start, level, form), start, 1), start.gradients[1], level)


@pytest.mark.parametrize("way", KINDS)
@both_forms
@every_level
def test_second_order_gradient(level, form, way, device):
    start = small(device)
    search = resume(start, level, form, KINDS[way])
    before, products, product = weight_state(search), [], search.hessian_product
    search.hessian_product = lambda *args: products.append(product(*args)) or products[-1]

    assert_agrees(architecture_gradient(search, start, 2), start.gradients[2], level)
    assert torch.equal(weight_state(search), before), "the finite difference left its mark on the weights"
    if level in ("O0", "O1", "O2"):  # here this term is a small part of the whole, which would agree without it
        assert cosine(-products[-1], start.correction) > (0.99 if level == "O0" else 0.7)


published_size = functools.cache(full_size)


@pytest.mark.gpu
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_gradients_at_the_published_size(level):
    start = published_size("cuda")
    searches = {form: resume(start, level, form) for form in FORMS}
    cosines = {
        (form, order): cosine(architecture_gradient(search, start, order), start.gradients[order])
        for form, search in searches.items()
        for order in (1, 2)
    }
    assert all(value >= 0.99 for value in cosines.values()), cosines


@both_forms
@every_level
def test_search_trains(level, form, device):
    start = small(device, TINY)
    search = resume(start, level, form)
    architecture, losses = flatten(search.model.architecture()), []
    for _ in range(8):
        search.second_order_step(start.train, start.validation)
        losses.append(search.weight_step(*start.train).item())
    assert losses[-1] < losses[0] - 0.02
    assert 3e-3 < (flatten(search.model.architecture()) - architecture).abs().max() < 0.05  # Adam's lr is 3e-3


@pytest.mark.parametrize(("way", "inner"), [*(("grad", inner) for inner in INNER_PASSES), ("backward", "unrolled")])
@both_forms
@every_level
def test_overflow_skips_only_the_architecture_step(level, form, way, inner, device):
    start = small(device, TINY)
    search = resume(start, level, form, KINDS[way], loss_scale="dynamic", max_loss_scale=1024.0)
    search.second_order_step(start.train, start.validation)
    architecture, weights = architecture_state(search), weight_state(search)
    passes = iter(INNER_PASSES)

    def overflowing_loss(model, batch):
        loss = Search.loss(search, model, batch)
        if next(passes) == inner:
            loss.register_hook(lambda gradient: gradient * torch.inf)
        return loss

    search.loss = overflowing_loss
    search.second_order_step(start.train, start.validation)
    del search.loss
    assert torch.equal(architecture_state(search), architecture)
    assert torch.equal(weight_state(search), weights)
    assert flatten(search.model.buffers()).isfinite().all()
    status = amp.status(search.adam, ARCHITECTURE)
    assert (status.steps_taken, status.steps_skipped) == (1, 1)
    assert status.loss_scale == (256 if inner == "lookahead" else 512)  # that overflow spoils the unrolled pass too

    search.weight_step(*start.train)
    status = amp.status(search.sgd, WEIGHTS)
    assert (status.steps_taken, status.steps_skipped, status.loss_scale) == (1, 0, 1024)
    assert 0 < (weight_state(search) - weights).norm() < torch.inf

    search.second_order_step(start.train, start.validation)
    assert 0 < (architecture_state(search) - architecture).norm() < torch.inf


@pytest.mark.parametrize(("level", "form", "way"), [("O1", "plain", "grad"), ("O2", "registered", "backward")])
def test_memory_is_flat_over_500_throw_away_models(level, form, way, device):
    start = small(device, Space(channels=1, cells=2, nodes=1, partial=1, operations=("skip",)))
    search, models = resume(start, level, form, KINDS[way]), weakref.WeakSet()
    batch, unroll = tuple(tensor[:4] for tensor in start.train), search.unroll

    def watched(train):
        models.add(model := unroll(train))
        return model

    def held_after(batches):
        for _ in range(batches):
            search.second_order_step(batch, batch)
            search.weight_step(*batch)
        gc.collect()
        return len(gc.get_objects()), torch.cuda.memory_allocated() if device == "cuda" else 0

    search.unroll = watched
    (objects, size), (later_objects, later_size) = held_after(50), held_after(450)
    assert not models
    assert later_objects - objects < 100  # one leaked object a model would give 450
    assert later_size <= size
