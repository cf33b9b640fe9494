"""A captured step does what the eager one does."""

import copy
import math
from functools import partial

import pytest
import torch
from torch import nn

import shim as amp
from shim.core.update import live_settings as recording
from shim.graphs.step_graph import _fingerprint
from shim.optimizers import FusedAdam, FusedLAMB, FusedNovoGrad, FusedSGD

OPTIMIZERS = {
    "SGD": lambda p: torch.optim.SGD(p, 0.1, momentum=0.9),
    "AdamW": lambda p: torch.optim.AdamW(p, 0.01),
    "FusedSGD": lambda p: FusedSGD(p, 0.1, momentum=0.9, dampening=0.1),
    "FusedAdam": lambda p: FusedAdam(p, 0.01),
    "FusedLAMB": lambda p: FusedLAMB(p, 0.01),
    "FusedNovoGrad": lambda p: FusedNovoGrad(p, 0.01),
}


def build(kind, level, device="cuda", clip=amp.clip_grad_norm_, set_to_none=True):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 1)).to(device)
    optimizer = OPTIMIZERS[kind](model.parameters())
    amp.initialize(model, optimizer, opt_level=level, loss_scale="dynamic", max_loss_scale=1024)
    amp._amp_state.loss_scalers[0]._scale_seq_len = 3

    def step(x, boost):
        optimizer.zero_grad(set_to_none=set_to_none)
        loss = (model(x).float() - x[:, :1]).square().mean()
        with amp.scale_loss(loss * boost, optimizer) as scaled:
            scaled.backward()
        clip(optimizer, 0.25)
        optimizer.step()
        return loss

    return model, optimizer, step


def inputs(i, size=16, device="cuda"):
    x = torch.randn(size, 8, generator=torch.Generator().manual_seed(i))
    return x.to(device), torch.tensor(math.inf if i in (0, 6, 7, 15) else 1.0, device=device)


def torch_clip(optimizer, max_norm, foreach=None):
    nn.utils.clip_grad_norm_(amp.master_params(optimizer), max_norm, foreach=foreach)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    "style",
    [{}, {"clip": torch_clip}, {"clip": partial(torch_clip, foreach=True), "set_to_none": False}],
    ids=["ours", "unedited", "old"],
)
def test_replays_follow_skips_growth_and_schedules(kind, level, style, capsys):
    outcomes = []
    for enabled in (False, True):
        model, optimizer, step = build(kind, level, **style)
        calls, history = [], []
        counted = amp.capture(lambda *args, step=step, calls=calls: (calls.append(1), step(*args))[1], enabled=enabled)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=30)  # moves the momentum too
        for i in range(24):
            history.append(counted(*inputs(i, size=4 if i % 5 == 4 else 16)).detach())
            schedule.step()
        assert len(calls) == (8 if enabled else 24)
        outcomes.append((history, model.state_dict(), amp.status(optimizer), capsys.readouterr().out))
    torch.testing.assert_close(outcomes[1][:2], outcomes[0][:2], rtol=0, atol=0)
    assert outcomes[1][2:] == outcomes[0][2:]
    assert outcomes[1][2].steps_skipped == outcomes[1][3].count("Skipping step") == 4


@pytest.mark.gpu
def test_loading_and_editing_between_replays():
    outcomes = []
    for enabled in (False, True):
        model, optimizer, step = build("AdamW", "O2")
        step = amp.capture(step, warmup=1, enabled=enabled)
        for i in range(21):
            step(*inputs(i))
            if i == 3:
                saved = copy.deepcopy([model.state_dict(), optimizer.state_dict(), amp.state_dict()])
            elif i == 8:
                for owner, state in zip((model, optimizer, amp), saved, strict=True):
                    owner.load_state_dict(state)
            elif i == 11:
                nn.init.zeros_(model[0].bias)
            elif i == 14:
                optimizer.state.clear()
            elif i == 17:
                model[0].weight.data = model[0].weight.data * 2
        outcomes.append(model.state_dict())
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.gpu
def test_replays_never_wait(no_waiting):
    _, optimizer, step = build("AdamW", "O2")
    step, batch = amp.capture(step), inputs(1)
    for _ in range(4):
        step(*batch)
    with no_waiting():
        for lr in range(9):
            optimizer.param_groups[0]["lr"] = lr / 1000
            step(*batch)
    assert amp.status(optimizer).steps_taken == 13


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_what_cannot_be_captured_is_refused():
    _, optimizer, step = build("AdamW", "O2")
    step = amp.capture(step, warmup=1)
    with pytest.raises(ValueError, match="a tensor on cpu"):
        step(*inputs(1, device="cpu"))
    amp.fuse_stock_optimizers(False)
    step(*inputs(1))
    with pytest.raises(RuntimeError, match="takes its own step"):
        step(*inputs(2))
    assert amp.status(optimizer).steps_taken == 1


@pytest.mark.gpu
def test_an_optimizers_own_step_is_captured_again_when_its_rate_changes():
    model = nn.ParameterList([torch.zeros(1)]).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1)
    amp.initialize(model, optimizer, opt_level="O0", verbosity=0)

    def step(take=True):
        optimizer.zero_grad()
        with amp.scale_loss(model[0].sum(), optimizer) as scaled:
            scaled.backward()
        if take:
            optimizer.step()

    step = amp.capture(step, warmup=1)
    with pytest.warns(UserWarning, match="starts over"):
        for optimizer.param_groups[0]["lr"] in (1, 1, 1, 10, 10, 10):
            step()
    step(False)
    with pytest.raises(RuntimeError, match="must include the step"):
        step(False)
    assert model[0].item() == -33


def test_the_fingerprint_holds_through_steps_and_sees_new_memory(place):
    model, optimizer, step = build("FusedAdam", "O2", place)
    step(*inputs(1, device=place))
    marks = [_fingerprint(optimizer)]
    step(*inputs(2, device=place))
    assert _fingerprint(optimizer) == marks[0]
    kept = model[0].weight.data
    model[0].weight.data = kept.clone()
    marks.append(_fingerprint(optimizer))
    optimizer.state.clear()
    assert marks[0] != marks[1] != _fingerprint(optimizer)


def test_needs_a_gpu_unless_disabled(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert amp.capture(print, enabled=False) is print
    with pytest.raises(RuntimeError, match="needs a CUDA device"):
        amp.capture(print)


def test_recorded_settings_follow_their_source(device):
    group, log = {"lr": 0.5}, recording.Recording(torch.device(device))
    with recording.into(log):
        first = recording.settings(lambda: (group["lr"], True), torch.device(device))
        second = recording.settings(lambda: (2,), torch.device(device))
    for group["lr"] in (0.5, 0.25):
        log.upload()
        assert (first.tolist(), second.tolist()) == ([group["lr"], 1], [2])


@pytest.mark.gpu
def test_a_learning_rate_on_the_gpu_is_read_there(no_waiting):
    weight = torch.ones(2, device="cuda", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    optimizer = FusedSGD([weight], lr=torch.tensor(0.25, device="cuda"))
    with no_waiting():
        optimizer.step()
    assert weight.tolist() == [0.75, 0.75]


class Gained(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.rate = nn.Parameter(torch.zeros(())), 1.0
        self.register_buffer("gain", torch.ones(()))
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total = self.total + x
        return self.weight * x * self.gain * self.rate


class Trainer:
    """Each step takes `x * boost * gain * rate` off the weight, and adds `x` to the total."""

    def __init__(self):
        self.model, self.calls = Gained().cuda(), 0
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1.0)
        amp.initialize(self.model, self.optimizer, opt_level="O1", loss_scale=2.0, verbosity=0)

    def step(self, x, *, boost=1.0):
        self.calls += 1
        self.optimizer.zero_grad()
        with amp.scale_loss(self.model(x) * boost, self.optimizer) as scaled:
            scaled.backward()
        self.optimizer.step()


@pytest.mark.gpu
def test_replaced_buffers_and_attributes_are_noticed():
    trainer, one = Trainer(), torch.ones((), device="cuda")
    model, step = trainer.model, amp.capture(trainer.step, warmup=1)
    for change in (lambda: None, lambda: setattr(model, "gain", 2 * one), lambda: setattr(model, "rate", 3.0)):
        change()
        for _ in range(10):
            step(one)
    assert (model.weight.item(), model.total.item(), trainer.calls) == (-90, 30, 6)


@pytest.mark.gpu
def test_methods_and_keywords():
    class Captured(Trainer):
        step = amp.capture(Trainer.step)

    first, second, one = Captured(), Captured(), torch.ones((), device="cuda")
    for i in range(8):
        first.step(one, boost=one * i)
        second.step(boost=2.0, x=one)
    assert [(t.model.weight.item(), t.calls) for t in (first, second)] == [(-28, 4), (-16, 4)]
    assert copy.deepcopy(first).calls == 4


@pytest.mark.gpu
def test_a_number_that_keeps_changing_is_reported():
    trainer, one = Trainer(), torch.ones((), device="cuda")
    step = amp.capture(trainer.step, warmup=1)
    with pytest.warns(UserWarning, match="Argument 'boost' of a captured step has had 8 values"):
        for i in range(10):
            step(one, boost=float(i))
    with pytest.warns(UserWarning, match="because Gained.rate keeps being replaced"):
        for trainer.model.rate in range(10):
            step(one)
    assert trainer.model.weight.item() == -90


@pytest.mark.gpu
def test_training_goes_on_after_a_step_that_waits_for_the_gpu():
    trainer, one = Trainer(), torch.ones((), device="cuda")
    step = amp.capture(lambda x: (x.item(), trainer.step(x)), warmup=1)
    step(one)
    with pytest.raises(RuntimeError, match="captur"):
        step(one)
    trainer.step(torch.ones(()).pin_memory().cuda(non_blocking=True) + 0 * torch.rand((), device="cuda"))
    assert trainer.model.weight.item() == -2
