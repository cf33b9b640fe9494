"""One suite over every optimizer that steps through our kernels."""

import copy
import doctest
import io
import math
import pickle
import sys
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import shim as amp
from shim.optimizers import (
    FusedAdagrad,
    FusedAdam,
    FusedLAMB,
    FusedMixedPrecisionLamb,
    FusedNovoGrad,
    FusedSGD,
    transformers_adamw,
)

FUSED = {
    "FusedSGD": lambda p: FusedSGD(p, 0.05, momentum=0.9, dampening=0.5, weight_decay=0.1),
    "FusedAdam": lambda p: FusedAdam(p, 0.01, weight_decay=0.1),
    "FusedAdam-2019": lambda p: FusedAdam(p, 0.01, weight_decay=0.1, max_grad_norm=0.25),
    "transformers": lambda p: transformers_adamw.AdamW(p, 0.01, weight_decay=0.1),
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


@pytest.mark.parametrize(
    ("plain", "mixed"),
    [
        (FusedAdam, partial(FusedAdam, capturable=True, master_weights=True)),
        (FusedLAMB, partial(FusedMixedPrecisionLamb, reduced_precision_dtype=torch.float16)),
    ],
    ids=["adam", "lamb"],
)
@pytest.mark.parametrize("passes_scaler", [False, True])
def test_own_masters_take_grad_scalers_half_gradients(device, plain, mixed, passes_scaler):
    want = Linear().half().float().to(device)
    train(want, plain(want.parameters(), 1e-4), range(4), scaled=False)
    model, scaler = Linear().half().to(device), torch.amp.GradScaler(device, init_scale=256)
    optimizer = mixed(model.parameters(), 1e-4)
    for i, factor in ((0, math.inf), (0, 1), (1, 1), (2, 1), (3, 1)):
        optimizer.zero_grad()
        scaler.scale(model(batch(i, device)) * factor).backward()
        optimizer.step(grad_scaler=scaler) if passes_scaler else scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(optimizer.state[model.weight]["master"], want.weight, rtol=0, atol=1e-6)
    assert torch.equal(model.weight, want.weight.half())
    assert torch.equal(model.weight.grad, batch(3, device).half())  # unscaled, as after any step of GradScaler's


def test_param_groups_master_lists_the_copies_that_are_stepped(device):
    weight = torch.ones(2, dtype=torch.float16, device=device, requires_grad=True)
    assert FusedAdam([weight]).param_groups_master == [{"params": [None]}]
    optimizer = FusedAdam([weight], 1e-5, capturable=True, master_weights=True)
    (master,) = optimizer.param_groups_master[0]["params"]
    assert optimizer.state[weight].keys() == {"exp_avg", "exp_avg_sq", "master"}
    weight.sum().backward()
    optimizer.step()
    assert master.tolist() == pytest.approx([1 - 1e-5] * 2, abs=1e-7)


@pytest.mark.gpu
@pytest.mark.parametrize("resumed", [False, True])
def test_a_graph_of_capturable_adam_follows_its_scheduler(resumed):
    weight = torch.zeros(4, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer, graph = FusedAdam([weight], lr=1.0, capturable=True), torch.cuda.CUDAGraph()
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1)
    if resumed:
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.step()
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(2):
        scheduler.step()
        graph.replay()
    assert weight.tolist() == pytest.approx([-1.11] * 4, abs=1e-4)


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
@pytest.mark.parametrize("turns", ["to", "ot", "otot", "toto"])
def test_state_crosses_between_torchs_optimizer_and_ours(ours, torchs, device, backend, turns):
    want, model, saved = Linear().to(device), Linear().to(device), None
    train(want, torchs(want.parameters()), range(2 * len(turns)), scaled=False)
    for i, turn in enumerate(turns):
        optimizer = {"t": torchs, "o": ours}[turn](model.parameters())
        if saved:
            optimizer.load_state_dict(saved)
        train(model, optimizer, [2 * i, 2 * i + 1], scaled=False)
        saved = through_a_file(optimizer.state_dict())
    torch.testing.assert_close(model.state_dict(), want.state_dict())


@pytest.mark.parametrize(("ours", "torchs"), [(FusedAdam, AdamW), (FusedAdagrad, torch.optim.Adagrad)])
def test_a_checkpoint_from_o2_trains_on_in_plain_torch(ours, torchs, place):
    model, plain, want = (Linear().to(place) for _ in range(3))
    train(want, torchs(want.parameters(), 0.01, weight_decay=0.1), range(4), scaled=False)
    optimizer = ours(model.parameters(), 0.01, weight_decay=0.1)
    amp.initialize(model, optimizer, opt_level="O2", max_loss_scale=1024, verbosity=0)
    train(model, optimizer, [0, None, 1])
    other = torchs(plain.parameters())
    for owner, source in (plain, model), (other, optimizer):
        owner.load_state_dict(through_a_file(source.state_dict()))
    train(plain, other, [2, 3], scaled=False)
    torch.testing.assert_close(plain.state_dict(), want.state_dict())


@pytest.mark.parametrize("option", [{"amsgrad": True}, {"maximize": True}, {"decoupled_weight_decay": False}])
def test_a_state_from_another_rule_is_reported_and_still_loads(option):
    model, optimizer = build("AdamW", "cpu")
    train(model, optimizer, [0, 1], scaled=False)
    saved, ours = optimizer.state_dict(), FusedAdam(model.parameters())
    saved["param_groups"][0].update(option)
    with pytest.warns(UserWarning, match=f"setting of {next(iter(option))}"):
        ours.load_state_dict(saved)
    assert ours.param_groups[0]["step"] == 2
    assert torch.equal(ours.state[model.weight]["exp_avg"], optimizer.state[model.weight]["exp_avg"])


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


@pytest.mark.parametrize("cls", [*CLASSES, FusedMixedPrecisionLamb, transformers_adamw.AdamW])
def test_docstring_example(cls):
    outcome = doctest.testmod(sys.modules[cls.__module__], extraglobs={"torch": torch})
    assert outcome.attempted and not outcome.failed
