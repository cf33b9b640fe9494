import copy
import inspect
import io
import math
import pickle

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

import shim as amp
from shim.optimizers.transformers_adamw import AdamW, adopt
from tests.optimizers import early
from tests.optimizers.early import LoopAdamW

OPTIONS = dict(lr=0.1, betas=(0.8, 0.95), eps=0.01, weight_decay=0.3)


def weights(device, dtype=torch.float32):
    return [torch.linspace(-1, 2, size, device=device, dtype=dtype).requires_grad_() for size in (5, 3)]


def run(optimizer, steps):
    """The second weight has a gradient only at odd steps, so the two counts differ."""
    first, second = optimizer.param_groups[0]["params"]
    for i in steps:
        first.grad, second.grad = (first.detach() * (i + 1)).sin() / 10, second.detach().cos() if i % 2 else None
        optimizer.step()
    return [first, second]


@pytest.mark.parametrize("correct_bias", [True, False])
def test_its_arithmetic_and_state_are_transformers(device, backend, correct_bias):
    ours = AdamW(weights(device), **OPTIONS, correct_bias=correct_bias, no_deprecation_warning=True)
    theirs = LoopAdamW(weights(device, torch.float64), **OPTIONS, correct_bias=correct_bias)
    torch.testing.assert_close(run(ours, range(6)), [weight.float() for weight in run(theirs, range(6))])
    saved = ours.state_dict()
    torch.testing.assert_close(saved, theirs.state_dict(), check_dtype=False)
    assert [(type(state["step"]), state["step"]) for state in saved["state"].values()] == [(int, 6), (int, 3)]
    assert ours.state[ours.param_groups[0]["params"][1]]["step"] == 3


@pytest.mark.parametrize(("first", "second"), [(AdamW, LoopAdamW), (LoopAdamW, AdamW)])
def test_checkpoints_cross(device, first, second):
    before = first(weights(device), **OPTIONS)
    after = second(copy.deepcopy(run(before, range(3))))
    after.load_state_dict(pickle.loads(pickle.dumps(before.state_dict())))
    torch.testing.assert_close(run(after, range(3, 6)), run(before, range(3, 6)))


def test_its_defaults_are_not_torchs():
    defaults = dict(lr=1e-3, betas=(0.9, 0.999), eps=1e-6, weight_decay=0.0, correct_bias=True)
    assert AdamW(weights("cpu")).defaults == defaults


def edited(old, new):
    """A copy of the reference class, as a script would keep one, with an edit."""
    source, names = inspect.getsource(LoopAdamW), dict(vars(early))
    assert old in source
    exec(source.replace(old, new), names)
    return names["LoopAdamW"]


@pytest.mark.parametrize(
    ("old", "new", "is_adopted"),
    [
        ("weight", "weight", True),
        ("lr=1e-3", "lr=0.5", True),
        ('square.sqrt() + group["eps"]', '(square + group["eps"]).sqrt()', False),
        ('lr * group["weight_decay"]', 'group["weight_decay"]', False),
        ('if group["correct_bias"] else 1', "", False),
        ("is not None:", 'is not None and self.state[weight].get("step", 0) < 1000:', False),
        ("weight -= lr * correction", "self.updates = 1; weight -= lr * correction", False),
        ("closure=None", "closure=None, scale=1", False),
    ],
)
def test_only_an_unchanged_step_is_adopted(old, new, is_adopted):
    assert adopt(edited(old, new)(weights("cpu"))) is is_adopted


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, AdamW, list])
def test_other_objects_are_not_adopted(kind):
    assert not adopt(kind(weights("cpu")))


def test_judging_leaves_no_trace():
    optimizer, random, calls = LoopAdamW(weights("cpu")), torch.get_rng_state(), []
    with register_optimizer_step_pre_hook(lambda *args: calls.append(args)):
        assert adopt(optimizer)
    assert not calls and not optimizer.state and torch.equal(random, torch.get_rng_state())


def trained(kind, device, level, adopted, patch=lambda optimizer: None):
    """Weights and state after five steps with a scheduler, of which the second overflows."""
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2).to(device)
    optimizer = kind(model.parameters(), **OPTIONS)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=64, verbosity=0)
    assert not adopted or adopt(optimizer)
    patch(optimizer)
    for i in range(5):
        optimizer.zero_grad()
        loss = model(torch.ones(3, device=device) * i).sum()
        with amp.scale_loss(loss * (math.inf if i == 1 else 1), optimizer) as scaled:
            scaled.backward()
        optimizer.step()
        scheduler.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return model.state_dict(), torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_an_adopted_optimizer_steps_on_the_kernels_to_the_same_state(place, level, monkeypatch):
    wanted = trained(LoopAdamW, place, level, adopted=False)
    found = trained(LoopAdamW, place, level, adopted=True, patch=lambda _: monkeypatch.setattr(early, "math", None))
    torch.testing.assert_close(found, wanted)
    assert [(type(state["step"]), state["step"]) for state in found[1]["state"].values()] == [(int, 4)] * 2


def test_a_step_that_is_patched_after_adoption_runs(place):
    kind, calls = edited("weight", "weight"), []

    def patch(_):
        own = kind.step
        kind.step = lambda self: calls.append(own(self))

    found = trained(kind, place, "O2", adopted=True, patch=patch)
    torch.testing.assert_close(found, trained(LoopAdamW, place, "O2", adopted=False))
    assert len(calls) == 4
