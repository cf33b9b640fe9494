"""Which calls of torch's `clip_grad_norm_` take our kernels, and that none can tell by its result."""

import inspect
import math
import pickle
from types import FunctionType

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad, clip_grad_norm_

import shim as amp
from shim import kernels
from shim.core import session
from shim.parallel.LARC import LARC
from shim.torch_private import RELEASE
from tests.core.norms import total_norm


@pytest.fixture
def ours(monkeypatch):
    """Gets an entry whenever our kernels clip."""
    calls, real = [], kernels.clip_factor
    monkeypatch.setattr(kernels, "clip_factor", lambda *args: calls.append(args) or real(*args))
    with kernels.use("extension"):
        yield calls


def build(level, device="cpu", dtype=torch.float32):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).to(device)
    params = list(model.parameters())
    optimizer = torch.optim.SGD([{"params": params[1::2]}, {"params": params[::2]}], 0.5)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=64, verbosity=0)
    if dtype != torch.float32:
        model[1].to(dtype)
    return model, optimizer


def backward(model, optimizer):
    with amp.scale_loss(sum(p.float().square().sum() for p in model.parameters()), optimizer) as scaled:
        scaled.backward()


def grads(optimizer):
    return [p.grad for p in amp.master_params(optimizer)]


def without(generator, count):
    for _ in range(count):
        next(generator)
    return generator


def compare(given, *args, level, device="cpu", dtype=torch.float32, **options):
    """The call gives what it gives with our kernels switched off."""
    outcomes = []
    for enabled in (False, True):
        amp.fuse_stock_optimizers(enabled)
        model, optimizer = build(level, device, dtype)
        backward(model, optimizer)
        norm = clip_grad_norm_(given(model, optimizer), *args, **options)
        outcomes.append((norm, grads(optimizer), [p.grad for p in model.parameters()]))
    torch.testing.assert_close(*outcomes, equal_nan=True)


WHOLE = {
    "master_params": lambda model, optimizer: amp.master_params(optimizer),
    "by-keyword": lambda model, optimizer: amp.master_params(optimizer=optimizer),
    "of-a-list": lambda model, optimizer: amp.master_params([optimizer]),
    "of-a-wrapper": lambda model, optimizer: amp.master_params(LARC(optimizer)),
    "reversed": lambda model, optimizer: list(amp.master_params(optimizer))[::-1],
}
OTHER = {
    "begun": lambda model, optimizer: without(amp.master_params(optimizer), 1),
    "one-group": lambda model, optimizer: optimizer.param_groups[0]["params"],
    "one-tensor": lambda model, optimizer: next(amp.master_params(optimizer)),
    "one-more": lambda model, optimizer: [*amp.master_params(optimizer), torch.ones(1)],
    "one-swapped": lambda model, optimizer: [*list(amp.master_params(optimizer))[1:], torch.ones(1)],
    "none": lambda model, optimizer: [],
}


@pytest.mark.parametrize("level", ["O1", "O2", "O4", "O5"])
@pytest.mark.parametrize("given", WHOLE)
def test_an_optimizers_parameters_take_our_kernels(device, ours, level, given):
    compare(WHOLE[given], 0.5, level=level, device=device)
    assert len(ours) == 1


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("given", OTHER)
def test_other_tensors_stay_with_torch(ours, level, given):
    compare(OTHER[given], 0.5, level=level)
    assert not ours


@pytest.mark.parametrize(("level", "taken"), [("O0", 0), ("O1", 1), ("O2", 0), ("O3", 0)])
def test_the_models_parameters_count_if_they_are_float32_and_the_optimizers(ours, level, taken):
    compare(lambda model, _: model.parameters(), 0.5, level=level)
    assert len(ours) == taken


@pytest.mark.parametrize(
    ("options", "taken"),
    [
        ({"max_norm": math.inf}, 1),
        ({"max_norm": 0}, 1),
        ({"max_norm": torch.tensor(0.5), "norm_type": 2}, 1),
        ({"max_norm": -1}, 0),
        ({"max_norm": math.nan}, 0),
        ({"max_norm": 0.5, "norm_type": "inf"}, 0),
        ({"max_norm": 0.5, "error_if_nonfinite": True}, 0),
        ({"max_norm": 0.5, "foreach": True}, 0),
        ({"max_norm": 0.5, "dtype": torch.float64}, 0),
    ],
    ids=str,
)
def test_options(ours, options, taken):
    compare(WHOLE["master_params"], level="O2", **options)
    assert len(ours) == taken


def test_the_generator_is_used_up_as_by_torch(ours):
    model, optimizer = build("O2")
    backward(model, optimizer)
    params = amp.master_params(optimizer)
    assert clip_grad_norm_(params, 0.5) > 0.5
    for options in ({}, {"norm_type": 1}):
        with pytest.warns(UserWarning, match="empty generator") as caught:
            assert clip_grad_norm_(params, 0.5, **options) == 0
        assert [warning.filename for warning in caught] == [__file__]
    assert len(ours) == 1


def test_inside_the_block_the_scaled_gradients_are_clipped(ours):
    model, optimizer = build("O1")
    with amp.scale_loss(model[2].bias.sum(), optimizer) as scaled:
        scaled.backward()
        with pytest.warns(UserWarning, match="still multiplied by the loss scale"):
            assert clip_grad_norm_(amp.master_params(optimizer), 32).item() == pytest.approx(64 * math.sqrt(2))
    assert model[2].bias.grad.norm().item() == pytest.approx(0.5)
    assert not ours


def test_a_group_that_was_added_behind_our_back_is_clipped_too(ours):
    model, optimizer = build("O1")
    backward(model, optimizer)
    late = nn.Parameter(torch.ones(()))
    late.grad = torch.tensor(1e4)
    optimizer.param_groups[0]["params"].append(late)
    clip_grad_norm_(amp.master_params(optimizer), 1)
    assert late.grad.item() == pytest.approx(1)
    assert len(ours) == 1


def test_torchs_function_keeps_its_identity_and_is_put_back(ours):
    signature, inner = inspect.signature(clip_grad_norm_), inspect.unwrap(clip_grad_norm_)
    code = inner.__code__
    model, optimizer = build("O2")
    for _ in range(2):
        backward(model, optimizer)
        assert inner.__code__ is not code
        assert inspect.signature(clip_grad_norm_) == signature
        assert pickle.loads(pickle.dumps(clip_grad_norm_)) is nn.utils.clip_grad_norm_
        amp._amp_state.handle._deactivate()
        assert inner.__code__ is code
        assert inspect.unwrap(clip_grad_norm_) is inner


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_can_still_be_compiled(level):
    model, optimizer = build(level)
    backward(model, optimizer)
    params = list(amp.master_params(optimizer))
    # The compiler can't trace the `.grad` of a Parameter subclass, such as a master. An older one can't trace clipping.
    whole = level == "O1" and RELEASE >= (2, 11)
    norm = torch.compile(lambda: clip_grad_norm_(params, 0.5), backend="eager", fullgraph=whole)()
    torch.testing.assert_close(norm, total_norm([2 * p.detach().float() for p in model.parameters()]))
    assert total_norm(grads(optimizer)).item() == pytest.approx(0.5)


def test_it_can_be_compiled_before_meanwhile_and_afterwards():
    model, optimizer = build("O1")
    params = list(model.parameters())
    clip = torch.compile(lambda: clip_grad_norm_(params, 0.5), backend="eager", fullgraph=RELEASE >= (2, 11))
    for change in (lambda: None, lambda: backward(model, optimizer), amp._amp_state.handle._deactivate):
        change()
        for param in params:
            param.grad = torch.ones_like(param)
        assert clip().item() == pytest.approx(math.sqrt(sum(p.numel() for p in params)))


class Marked(torch.Tensor):
    pass


def outcome(norm):
    """Torch takes the norm of sparse gradients from 2.14 on, and refused before."""
    try:
        return float(norm())
    except NotImplementedError:
        return "refused"


@pytest.mark.parametrize("oddity", ["no-gradients", "subclass", "sparse", "repeated"])
def test_odd_gradients_and_optimizers_stay_with_torch(ours, oddity):
    model, optimizer = build("O1")
    backward(model, optimizer)
    bias = model[2].bias
    if oddity == "no-gradients":
        optimizer.zero_grad()
    elif oddity == "subclass":
        bias.grad = bias.grad.as_subclass(Marked)
    elif oddity == "sparse":
        bias.grad = bias.grad.to_sparse()
    elif oddity == "repeated":
        optimizer.param_groups[0]["params"].append(bias)
    listed = [param for group in optimizer.param_groups for param in group["params"]]
    expected = outcome(lambda: total_norm([p.grad for p in listed if p.grad is not None]))
    assert outcome(lambda: clip_grad_norm_(amp.master_params(optimizer), 0.5)) == expected
    assert (expected == 0) == (oddity == "no-gradients")
    assert not ours


def foreign(parameters, max_norm, norm_type=2.0, error_if_nonfinite=False, foreach=None):
    return "theirs"


def newer(parameters, max_norm, norm_type=2.0, error_if_nonfinite=False, foreach=None, option=None):
    return "theirs"


@pytest.mark.parametrize(
    "function", [foreign, FunctionType(newer.__code__, vars(clip_grad), argdefs=newer.__defaults__)]
)
def test_another_librarys_function_and_one_with_more_options_do_their_own_work(monkeypatch, function):
    monkeypatch.setattr(clip_grad, "clip_grad_norm_", function)
    model, optimizer = build("O1")
    backward(model, optimizer)
    assert clip_grad.clip_grad_norm_(amp.master_params(optimizer), 0.5) == "theirs"


def test_an_optimizer_may_be_initialized_while_another_thread_goes_through_them():
    kept = [build("O1"), build("O1")]
    walk = iter(session.current.records)
    next(walk)
    kept.append(build("O1"))
    assert len(list(walk)) == 1


@pytest.mark.parametrize("foreach", [None, False])
def test_both_paths_give_the_masters_norm_once_the_half_gradients_are_gone(foreach):
    model, optimizer = build("O2")
    backward(model, optimizer)
    expected = amp.clip_grad_norm_(optimizer, math.inf).item()
    for param in model.parameters():
        param.grad = None if param.dtype == torch.float16 else param.grad
    assert clip_grad_norm_(amp.master_params(optimizer), 1, foreach=foreach).item() == pytest.approx(expected)
    assert expected > 0
