"""Things that real scripts do between passes and steps, each against the same script at O0."""

import copy
import io
import json
import math
import pickle

import pytest
import torch
from torch import nn

import shim as amp
from shim.optimizers import FusedAdam


class Pair(nn.Module):
    def __init__(self, size=2):
        super().__init__()
        self.a, self.b = (nn.ParameterList([torch.ones(size)]) for _ in range(2))


def build(device, level="O2", lr=0.25, size=2, kind=torch.optim.SGD):
    model = Pair(size).to(device)
    optimizer = kind(model.parameters(), lr)
    return amp.initialize(model, optimizer, opt_level=level, loss_scale="dynamic", max_loss_scale=64, verbosity=0)


def backward(module, optimizer, factor=1.0):
    with amp.scale_loss(sum(p.float().sum() for p in module.parameters()) * factor, optimizer) as scaled:
        scaled.backward()


def perturb_by_swapping(model, optimizer):
    backward(model, optimizer)
    weight = model.a[0]
    kept, weight.data = weight.data.clone(), weight.data + 4
    backward(model, optimizer)
    list(amp.master_params(optimizer))
    weight.data = kept
    optimizer.step()


def perturb_in_place(model, optimizer):
    for _ in range(8):
        optimizer.zero_grad()
        backward(model, optimizer, 2**-12)  # far below a half weight's spacing
        kept = model.a[0].detach().clone()
        model.a[0].detach().add_(1)
        backward(model, optimizer, 0)
        model.a[0].detach().copy_(kept)
        optimizer.step()


def zero_one_of_two(which):
    def script(model, optimizer):
        backward(model.a, optimizer)
        backward(model.b, optimizer)
        getattr(model, which).zero_grad()
        backward(getattr(model, which), optimizer, 2)
        optimizer.step()

    script.__name__ = f"zero_{which}"
    return script


def step_then_edit_before_any_pass(model, optimizer):
    optimizer.step()
    model.a[0].data.fill_(10)
    backward(model, optimizer)
    optimizer.step()


def read_gradients_in_a_post_hook(model, optimizer):
    @torch.no_grad()
    def step_again(optimizer, *_):
        for param in optimizer.param_groups[0]["params"]:
            param.sub_(param.grad)

    optimizer.register_step_post_hook(step_again)
    backward(model, optimizer)
    optimizer.step()


@pytest.mark.parametrize(
    "script",
    [
        perturb_by_swapping,
        perturb_in_place,
        zero_one_of_two("a"),
        zero_one_of_two("b"),
        step_then_edit_before_any_pass,
        read_gradients_in_a_post_hook,
    ],
)
def test_same_weights_as_float32(script, device):
    pairs = build(device, "O0"), build(device, "O2")
    for pair in pairs:
        script(*pair)
    torch.testing.assert_close(pairs[1][0].state_dict(), pairs[0][0].state_dict(), rtol=0, atol=0)


def test_overlapping_gradients_are_unscaled_once(device):
    model = nn.ParameterList([torch.ones(1, 2), torch.ones(6)]).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 1)
    amp.initialize(model, optimizer, opt_level="O1", verbosity=0)
    tokens = torch.cat([torch.ones(2, 2, device=device), model[0]]) + model[1].view(3, 2)
    with amp.scale_loss((tokens * torch.full_like(tokens, 0.25)).sum(), optimizer) as scaled:
        scaled.backward()
    assert [p.grad.unique().tolist() for p in model] == [[0.25], [0.25]]


def test_a_lazily_negated_gradient_keeps_its_sign(device):
    weight = torch.ones(1, device=device, requires_grad=True)
    weight.grad = torch.tensor([2j], device=device).conj().imag
    assert weight.grad.is_neg()
    amp.optimizers.FusedSGD([weight], 1).step()
    assert weight.item() == 3


def test_a_new_optimizer_does_not_inherit_a_dead_ones_gradients(device):
    model, optimizer = build(device)
    backward(model, optimizer, math.inf)
    assert not next(amp.master_params(optimizer)).grad.isfinite().any()
    optimizer = torch.optim.SGD(model.parameters(), 0.25)
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=64, verbosity=0)
    model.zero_grad()
    backward(model, optimizer)
    optimizer.step()
    assert model.a[0].tolist() == [0.75, 0.75]


def test_a_kept_gradient_survives_a_failed_pass(device):
    model, optimizer = build(device, size=1 << 17)
    backward(model, optimizer)
    masters = list(amp.master_params(optimizer))
    kept = masters[0].grad
    amp.clip_grad_norm_(optimizer, math.inf)
    for master in masters:
        master.grad = None
    with pytest.raises(MemoryError), amp.scale_loss(model.a[0].sum(), optimizer):
        raise MemoryError
    optimizer.zero_grad()
    assert kept.untyped_storage().nbytes() == 1 << 19


@pytest.mark.parametrize("edit", [lambda model: model.a[0].grad.data.clamp_(-1, 1), nn.Module.zero_grad])
def test_edits_that_miss_the_masters_warn_once(device, edit):
    model, optimizer = build(device)
    with pytest.warns(UserWarning, match=r"a\.0.*master_params") as heard:
        for _ in range(4):
            backward(model, optimizer)
            edit(model)
            optimizer.step()
            amp.status(optimizer)  # on a GPU the finding arrives in the background
    assert len(heard) == 1


class Lookahead:
    """Goes half of the way at every second step, for the parameters that have a gradient."""

    def __init__(self, inner):
        self.inner, self.param_groups, self.steps = inner, inner.param_groups, 0
        self.slow = [p.detach().clone() for p in inner.param_groups[0]["params"]]

    def step(self):
        self.inner.step()
        self.steps += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.steps % 2 == 0 and fast.grad is not None:
                fast.data.copy_(slow.lerp_(fast.data, 0.5))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_lookahead_made_after_initialize(device, level):
    model, optimizer = build(device, level)
    wrapper = Lookahead(optimizer)
    for factor in (1, math.inf, 1):
        model.zero_grad()
        backward(model, wrapper, factor)
        wrapper.step()
    assert (wrapper.steps, model.a[0].tolist()) == (2, [0.75, 0.75])


def test_a_wrapper_whose_inner_optimizer_has_other_groups_is_refused():
    model = Pair()
    sharded = torch.optim.SGD(model.parameters(), 1)
    sharded.optim = torch.optim.SGD(model.a.parameters(), 1)
    with pytest.raises(RuntimeError, match="groups of its own"):
        amp.initialize(model, sharded, opt_level="O2")
    assert model.a[0].dtype == torch.float32


def test_saved_masters_load_in_plain_pytorch():
    _, optimizer = build("cpu")
    torch.save(list(amp.master_params(optimizer)), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert [(type(p), p.dtype, p.tolist()) for p in loaded] == [(nn.Parameter, torch.float32, [1, 1])] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pair: pickle.loads(pickle.dumps(pair))])
def test_a_copied_pair_trains_once_initialized(device, duplicate):
    model, optimizer = amp.initialize(*duplicate(build(device)), opt_level="O2", max_loss_scale=64, verbosity=0)
    backward(model, optimizer)
    optimizer.step()
    assert model.a[0].tolist() == [0.75, 0.75]


def test_the_step_count_acts_as_an_int(place):
    model, optimizer = build(place, kind=FusedAdam)
    for factor in (1, math.inf, 1):
        backward(model, optimizer, factor)
        optimizer.step()
    step = optimizer.param_groups[0]["step"]
    derived = [
        step + 1,
        1 - step,
        step / 4,
        0.5**step,
        step * 0.25,
        step < 2.5,
        step == 2,
        f"{step:03}",
        copy.copy(step),
    ]
    assert json.dumps(derived) == '[3, -1, 0.5, 0.25, 0.5, true, true, "002", 2]'
