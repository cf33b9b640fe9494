"""One suite over every optimizer that steps through our kernels."""

import copy
import doctest
import io
import math
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import shim as amp
from shim.optimizers import FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD

FUSED = {
    "FusedSGD": lambda p: FusedSGD(p, 0.05, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "FusedAdam": lambda p: FusedAdam(p, 0.01, weight_decay=0.1),
    "FusedLAMB": lambda p: FusedLAMB(p, 0.01),
    "FusedNovoGrad": lambda p: FusedNovoGrad(p, 0.01, weight_decay=0.1),
    "FusedNovoGrad-max": lambda p: FusedNovoGrad(p, 0.01, norm_type=0, init_zero=True),
    "FusedAdagrad": lambda p: FusedAdagrad(p, 0.05, weight_decay=0.1),
}
STOCK = {
    "SGD": lambda p: SGD(p, 0.05, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "Adam": lambda p: Adam(p, 0.01, weight_decay=0.1),
    "AdamW": lambda p: AdamW(p, 0.01),
}
every = pytest.mark.parametrize("kind", [*FUSED, *STOCK])
fused = pytest.mark.parametrize("kind", FUSED)
CLASSES = [FusedAdagrad, FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD]


class Linear(nn.Module):
    """The loss is linear in the weights, so every precision gets the same gradients."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1, 6) + 1 / 3)
        self.norm = nn.BatchNorm1d(3)

    def forward(self, x):
        return sum((p.float() * x[: p.numel()].float()).sum() for p in self.parameters())


def build(kind, device, level=None):
    model = Linear().to(device)
    optimizer = {**FUSED, **STOCK}[kind](model.parameters())
    if level:
        amp.initialize(model, optimizer, opt_level=level, loss_scale="dynamic", max_loss_scale=1024, verbosity=0)
    return model, optimizer


def batch(i, device):
    return (torch.arange(6, device=device) * (i + 3) % 7 - 2.5) / 4


def train(model, optimizer, batches, scaled=True, clip=None):
    """A batch of None overflows."""
    for i in batches:
        optimizer.zero_grad()
        loss = model(batch(i or 0, model.weight.device)) * (math.inf if i is None else 1)
        if scaled:
            with amp.scale_loss(loss, optimizer) as scaled_loss:
                scaled_loss.backward()
        else:
            loss.backward()
        if clip and scaled:
            amp.clip_grad_norm_(optimizer, clip)
        elif clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


def through_a_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@every
@pytest.mark.parametrize("level", ["O1", "O2", "O5"])
@pytest.mark.parametrize("clip", [None, 0.5])
def test_skipped_steps_leave_no_trace(kind, place, backend, level, clip):
    want, plain = build(kind, place)
    train(want, plain, [0, 1, 2, 3], scaled=False, clip=clip)
    model, optimizer = build(kind, place, level)
    train(model, optimizer, [None, None, 0, 1, None, 2, 3], clip=clip)
    torch.testing.assert_close(list(amp.master_params(optimizer)), list(want.parameters()), rtol=1e-5, atol=1e-6)
    assert torch.equal(model.weight, next(amp.master_params(optimizer)).to(model.weight.dtype))
    assert amp.status(optimizer) == amp.Status(128, steps_taken=4, steps_skipped=3, last_step_skipped=False)


@every
@pytest.mark.parametrize("level", ["O2", "O3"])
@pytest.mark.parametrize("before", [[None], [0, None, 1]], ids=["only-skips", "under-way"])
def test_resume_is_exact(kind, place, level, before):
    if kind in STOCK and level == "O3":
        level = "O1"  # on half parameters these take their own step
    model, optimizer = build(kind, place, level)
    train(model, optimizer, before, clip=0.5)
    saved = through_a_file([model.state_dict(), optimizer.state_dict(), amp.state_dict()])
    train(model, optimizer, [2, 3], clip=0.5)
    resumed, other = build(kind, place, level)
    for owner, state in zip((resumed, other, amp), saved, strict=True):
        owner.load_state_dict(state)
    train(resumed, other, [2, 3], clip=0.5)
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.gpu
@every
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_step_never_waits_for_the_gpu(kind, level, no_waiting):
    model, optimizer = build(kind, "cuda", level)
    with no_waiting():
        train(model, optimizer, [None, 0, 1, None, 2, 3, 4, 5, 6], clip=0.5)
        with pytest.raises(RuntimeError, match="synchroniz"):
            amp.status(optimizer)
    assert amp.status(optimizer).steps_skipped == 2


@fused
def test_works_with_grad_scaler(kind, device):
    want, plain = build(kind, device)
    train(want, plain, [0, 1], scaled=False)
    (model, optimizer), scaler = build(kind, device), torch.amp.GradScaler(device)
    for i, factor in ((0, math.inf), (0, 1), (1, 1)):
        optimizer.zero_grad()
        scaler.scale(model(batch(i, device)) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(model.state_dict(), want.state_dict())


def test_capturable_adam_takes_grad_scalers_half_gradients(device):
    want = Linear().half().float().to(device)
    train(want, FusedAdam(want.parameters(), 1e-4), range(4), scaled=False)
    model, scaler = Linear().half().to(device), torch.amp.GradScaler(device, init_scale=256)
    optimizer = FusedAdam(model.parameters(), 1e-4, capturable=True, master_weights=True)
    for i, factor in ((0, math.inf), (0, 1), (1, 1), (2, 1), (3, 1)):
        optimizer.zero_grad()
        scaler.scale(model(batch(i, device)) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(optimizer.state[model.weight]["master"], want.weight, rtol=0, atol=1e-6)
    assert torch.equal(model.weight, want.weight.half())


@fused
def test_copies_keep_their_options_and_state(kind, device):
    pair = build(kind, device)
    train(*pair, [0], scaled=False)
    copies = [copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))]
    for model, optimizer in (pair, *copies):
        train(model, optimizer, [1], scaled=False)
        assert torch.equal(model.weight, pair[0].weight)


@fused
def test_layouts_of_gradient_and_state_do_not_matter(kind, device):
    torch.manual_seed(0)
    start, grad = torch.randn(2, 2, 3, 4, 5, device=device)
    plain, last = nn.Parameter(start.clone()), nn.Parameter(start.contiguous(memory_format=torch.channels_last))
    first, second = FUSED[kind]([plain]), FUSED[kind]([last])
    plain.grad, last.grad = grad, grad
    first.step()
    last.data.copy_(plain)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for optimizer in (first, second):
        optimizer.step()
    torch.testing.assert_close(last, plain)


@pytest.mark.parametrize(
    ("ours", "torchs"),
    [
        (FUSED["FusedSGD"], STOCK["SGD"]),
        (lambda p: FusedAdam(p, 0.01, weight_decay=0.01), STOCK["AdamW"]),
        (lambda p: FusedAdam(p, 0.01, weight_decay=0.1, adam_w_mode=False), STOCK["Adam"]),
        (FUSED["FusedAdagrad"], lambda p: torch.optim.Adagrad(p, 0.05, weight_decay=0.1)),
    ],
    ids=["sgd", "adamw", "adam", "adagrad"],
)
def test_continues_from_torchs_optimizer_with_its_results(ours, torchs, device, backend):
    want = Linear().to(device)
    reference = torchs(want.parameters())
    train(want, reference, [0, 1], scaled=False)
    model = copy.deepcopy(want)
    optimizer = ours(model.parameters())
    optimizer.load_state_dict(through_a_file(reference.state_dict()))
    for pair in ((want, reference), (model, optimizer)):
        train(*pair, [2, 3, 4], scaled=False)
    torch.testing.assert_close(model.state_dict(), want.state_dict())


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("set_grad_none", [True, False])
def test_set_grad_none(cls, set_grad_none):
    weight = torch.ones(1, requires_grad=True)
    weight.backward()
    cls([weight], lr=1, set_grad_none=set_grad_none).zero_grad()
    assert weight.grad is None if set_grad_none else weight.grad == 0


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (FusedSGD, "lr", -1), (FusedSGD, "lr", None), (FusedSGD, "nesterov", True), (FusedAdam, "amsgrad", True),
        (FusedAdam, "betas", (0.9, 1)), (FusedAdam, "master_weights", True), (FusedLAMB, "max_grad_norm", 0),
        (FusedNovoGrad, "norm_type", 1), (FusedAdagrad, "eps", math.nan),
    ],
)  # fmt: skip
def test_bad_options_are_echoed(cls, name, value):
    with pytest.raises(ValueError, match=name) as refusal:
        cls(Linear().parameters(), **{"lr": 1, name: value})
    assert repr(value) in str(refusal.value)


@pytest.mark.parametrize("cls", CLASSES)
def test_docstring_example(cls):
    outcome = doctest.testmod(sys.modules[cls.__module__], extraglobs={"torch": torch})
    assert outcome.attempted and not outcome.failed
