"""Copies and compiled forms of a model in training, and the containers that go in and out of it."""

import copy
import dataclasses
import io
import pickle
import warnings
from collections import UserDict, namedtuple
from unittest import mock

import pytest
import torch
from torch import nn

import shim as amp
from tests.faults.runs import adamw, assert_same, sgd, snapshot


def saved_and_loaded(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {"deepcopy": copy.deepcopy, "pickle": lambda x: pickle.loads(pickle.dumps(x)), "save": saved_and_loaded}
copiers = pytest.mark.parametrize("copier", COPIERS.values(), ids=COPIERS)


@copiers
def test_a_copy_trains_apart_from_its_original(copier, like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        twin = copier(model)
        its_optimizer = adamw(twin.parameters())
        run.initialize(twin, its_optimizer)
        run.train(twin, its_optimizer, range(3, 6))
        run.train(model, optimizer, range(6, 8))
        return run.moved(model), run.moved(twin)

    like_float32(script)


@copiers
def test_a_model_and_optimizer_copied_together_continue_exactly(copier, run):
    model, optimizer = run.setup(adamw)
    run.train(model, optimizer)
    twin, its_optimizer = copier((model, optimizer))
    run.train(model, optimizer)
    expected = snapshot(model)
    with pytest.raises(RuntimeError, match="a copy of an optimizer"):
        run.train(twin, its_optimizer)
    run.initialize(twin, its_optimizer)
    run.train(twin, its_optimizer)
    assert_same([twin.state_dict(), model.state_dict()], [expected, expected])


def test_an_averaged_copy_follows_training(like_float32):
    def script(run):
        model, optimizer = run.setup()
        averaged = torch.optim.swa_utils.AveragedModel(model)
        for batch in range(3):
            run.train(model, optimizer, [batch])
            averaged.update_parameters(model)
        return averaged(run.random(0, 16, 6))

    like_float32(script)


def traced(model, x):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*torch.jit.* is deprecated")
        return torch.jit.trace(model, x, check_trace=False)


def compiled(model, x):
    torch.compiler.reset()
    return torch.compile(model, backend="aot_eager")


def replicated(model, x):
    if x.is_cuda:
        return nn.DataParallel(model, device_ids=[0, 0])
    with mock.patch("torch.cuda.is_available", return_value=False):  # or it would move the model to the GPU
        return nn.DataParallel(model)


FORMS = {"DataParallel": replicated, "trace": traced, "compile": compiled}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_training_through_another_form_of_the_model(form, like_float32):
    def script(run):
        model, optimizer = run.setup()
        other = model if run.plain else FORMS[form](model, run.random(0, 16, 6))
        run.train(other, optimizer)
        run.overflow(other, optimizer)
        run.train(other, optimizer)
        return run.moved(model)

    like_float32(script)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.needs_torch(2, 8)
def test_an_export_of_a_copy_keeps_the_weights_of_its_moment(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        x, frozen = run.random(0, 16, 6), copy.deepcopy(model)
        exported = frozen if run.plain else torch.export.export(frozen, (x,)).module()
        run.train(model, optimizer)
        return exported(x), run.moved(model)

    like_float32(script)


Pair = namedtuple("Pair", "ids values")


@dataclasses.dataclass(frozen=True)
class Record:
    ids: torch.Tensor
    values: torch.Tensor


class Fields(dict):
    pass


class Encoding(UserDict):
    """Like a tokenizer's batch, whose `to` converts every tensor."""

    def to(self, target):
        return Encoding({name: value.to(target) for name, value in self.items()})


def unpack(batch):
    return (batch.ids, batch.values) if isinstance(batch, Pair | Record) else (batch["ids"], batch["values"])


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(2100, 6), nn.Linear(6, 3)

    def forward(self, batch):
        ids, values = unpack(batch)
        return type(batch)(ids=ids, values=self.linear(self.embedding(ids) + values))


@pytest.mark.parametrize("kind", [Pair, Record, Fields, Encoding])
def test_containers_keep_their_type_and_their_integers(kind, like_float32):
    def script(run):
        model, optimizer = run.setup(sgd, Tagger)
        ids = torch.arange(2049, 2065, device=run.device)  # float16 can't hold the odd ones
        for batch in range(2):
            optimizer.zero_grad()
            output = model(batch=kind(ids=ids, values=run.random(batch, 16, 6)))
            assert type(output) is kind
            assert_same(unpack(output)[0], ids)
            run.backward(run.error(unpack(output)[1]), optimizer)
            optimizer.step()
        return run.moved(model)

    like_float32(script)


def test_dicts_and_tuples_come_back_as_they_went_in(run):
    models = Fields(generator=run.model(), critic=run.model(seed=1))
    optimizers = tuple(sgd(model.parameters()) for model in models.values())
    got_models, got_optimizers = amp.initialize(models, optimizers, **run.options)
    assert type(got_models) is Fields and list(got_models.items()) == list(models.items())
    assert got_optimizers == optimizers
