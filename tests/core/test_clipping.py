"""`amp.clip_grad_norm_` against torch's, however the script meddles with the gradients."""

import math

import pytest
import torch
from torch import nn

import shim as amp
from shim import kernels
from tests.core.norms import total_norm

MEDDLING = {
    "nothing": lambda masters: None,
    "read": lambda masters: masters[0].grad,
    "edit-through-data": lambda masters: masters[0].grad.data.mul_(3),
    "assign": lambda masters: setattr(masters[0], "grad", torch.ones_like(masters[0])),
    "autograd": lambda masters: masters[0].sum().backward(),
    "old-name": lambda masters: masters[0]._grad.mul_(3),
    "drop": lambda masters: setattr(masters[0], "grad", None),
}


def build(device, level="O2"):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.5, weight_decay=0.1)
    return amp.initialize(model, optimizer, opt_level=level, loss_scale=64, verbosity=0)


def backward(params, optimizer, weight=1.0):
    with amp.scale_loss(sum(p.float().square().sum() for p in params) * weight, optimizer) as scaled:
        scaled.backward()


def torchs(optimizer, *args, **kwargs):
    return nn.utils.clip_grad_norm_(amp.master_params(optimizer), *args, **kwargs, foreach=False)  # not on our kernels


def unedited(optimizer, max_norm):
    return nn.utils.clip_grad_norm_(amp.master_params(optimizer), max_norm)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("meddle", MEDDLING)
@pytest.mark.parametrize("script", ["bc", "bmc", "bcm", "bcc", "bcbc", "bhc", "hbmc", "bmbc", "bczb", "bCm"])
def test_same_norms_and_weights_as_torch(device, level, meddle, script):
    """b: backward, h: backward of half the model, c: clip, C: clip that doesn't bind, m: meddle, z: zero."""
    outcomes = []
    for clip in (torchs, amp.clip_grad_norm_, unedited):
        model, optimizer = build(device, level)
        params, masters, norms = list(model.parameters()), list(amp.master_params(optimizer)), []
        for action in ("z" + script + "s") * 2:
            if action in "bh":
                backward(params if action == "b" else params[:3], optimizer)
            elif action in "cC":
                norms.append(clip(optimizer, 0.5 if action == "c" else 1e3))
            elif action == "m":
                MEDDLING[meddle](masters)
            elif action == "z":
                optimizer.zero_grad()
            else:
                optimizer.step()
        outcomes.append((norms, masters))
    torch.testing.assert_close(outcomes[1:], [outcomes[0]] * 2)


def test_masters_cost_no_pass_unless_they_are_read(device, monkeypatch):
    model, optimizer = build(device)
    backward(model.parameters(), optimizer)
    touched = []
    for name in ("multiply", "squared_norms"):
        real = getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda ts, *a, real=real: (touched.append(len(ts)), real(ts, *a))[1])
    amp.clip_grad_norm_(optimizer, 0.5)
    assert touched == [2, 2]  # the batch norm's own two
    norm = total_norm([p.grad for p in amp.master_params(optimizer)])
    assert touched == [2, 2, 4]
    assert norm.item() == pytest.approx(0.5, rel=1e-5)


@pytest.mark.parametrize("clip", [amp.clip_grad_norm_, unedited])
def test_reading_the_gradients_changes_no_bit(device, clip):
    """Only one rank may be logging them."""
    results = []
    for look in ("never", "before", "after"):
        model, optimizer = build(device)
        backward(model.parameters(), optimizer)
        if look == "before":
            assert next(amp.master_params(optimizer)).grad is not None
        clip(optimizer, 0.3)
        if look == "after":
            assert next(amp.master_params(optimizer)).grad is not None
        optimizer.step()
        results.append(model.state_dict())
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_several_optimizers_are_clipped_as_one(device):
    (first, one), (second, other) = build(device), build(device)
    backward([*first.parameters(), *second.parameters()], [one, other])
    amp.clip_grad_norm_([one, other], 0.5)
    assert torchs([one, other], math.inf).item() == pytest.approx(0.5, rel=1e-5)


def test_other_norms_and_non_finite_ones(device):
    model, optimizer = build(device)
    assert amp.clip_grad_norm_(optimizer, 1) == 0
    backward(model.parameters(), optimizer)
    assert amp.clip_grad_norm_(optimizer, 1, math.inf) == 2  # twice the batch norm's weight
    backward(model.parameters(), optimizer, math.nan)
    assert amp.clip_grad_norm_(optimizer, 1).isnan()
    with pytest.raises(RuntimeError, match="non-finite"):
        amp.clip_grad_norm_(optimizer, 1, error_if_nonfinite=True)


def test_scaled_gradients_are_not_clipped():
    model, optimizer = build("cpu")
    with amp.scale_loss(model[0].bias.sum(), optimizer), pytest.raises(RuntimeError, match="still scaled"):
        amp.clip_grad_norm_(optimizer, 1)


@pytest.mark.parametrize("reader", ["script", "step", "closure"])
def test_code_that_reads_gradients_without_python_finds_them_clipped(reader):
    """As TorchScript and C++ extensions do."""
    norms = []

    def read(params):
        norms.append(total_norm([torch.Tensor.grad.__get__(p) for p in params]).item())

    class Own(torch.optim.SGD):
        def step(self, closure=None):
            if closure is not None:
                closure()
            read(self.param_groups[0]["params"])

    def work():
        backward(model.parameters(), optimizer)
        unedited(optimizer, 0.25)

    model = nn.Linear(3, 4)
    optimizer = Own(model.parameters())
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=64, verbosity=0)
    if reader == "closure":
        optimizer.step(work)
    else:
        work()
        optimizer.step() if reader == "step" else read(amp.master_params(optimizer))
    assert norms == [pytest.approx(0.25)]
