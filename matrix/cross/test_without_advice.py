"""With every warning taken away, each result is the same to the last bit."""

import warnings

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

import shim as amp
from matrix.cross.cases import cases
from matrix.harness.subject import Subject
from shim import advice, kernels
from shim.core import events
from shim.core.loop import restore


def both_ways(run, monkeypatch):
    results = []
    for listeners in (advice.LISTENERS, ()):
        monkeypatch.setattr(events, "listeners", listeners)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            results.append((run(), len(said)))
        restore.reset()
    return results


def bits(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.detach().flatten().contiguous().view(torch.uint8).tolist()
    if isinstance(value, dict):
        return {key: bits(item) for key, item in value.items()}
    return list(map(bits, value)) if isinstance(value, list) else repr(value)


@pytest.mark.parametrize("case", cases()[::7], ids=lambda case: case.id)
def test_case(case, device, monkeypatch):
    def run():
        with kernels.use(case.kernels):
            subject = Subject(case.setup(device))
            return bits([call(subject) for call in case.program()])

    (watched, _), (unwatched, _) = both_ways(run, monkeypatch)
    assert watched and watched == unwatched


#: Between two passes, each of these earns a warning at the level beside it.
MISTAKES = {
    "half-clip": ("O2", lambda model, loss: clip_grad_norm_(model.parameters(), 0.1)),
    "half-data": ("O2", lambda model, loss: model[0].weight.grad.data.mul_(0.5)),
    "plain-backward": ("O2", lambda model, loss: loss().backward()),
    "weight-data": ("O2", lambda model, loss: model[0].weight.data.clamp_(-0.1, 0.1)),
    "scaled-clip": ("O1", lambda model, loss: clip_grad_norm_(model.parameters(), 0.1)),
}


@pytest.mark.parametrize(("level", "mistake"), MISTAKES.values(), ids=MISTAKES)
def test_a_script_that_is_warned(level, mistake, device, monkeypatch):
    def run():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)).to(device)
        optimizer, x = (
            torch.optim.Adam((model[0] if level == "O1" else model).parameters()),
            torch.randn(8, 4).to(device),
        )
        amp.initialize(model, optimizer, opt_level=level, max_loss_scale=256, verbosity=0)
        for _ in range(5):
            model.zero_grad()
            for _ in range(2):
                with amp.scale_loss(model(x).square().mean(), optimizer) as scaled:
                    scaled.backward()
                mistake(model, lambda: model(x).square().mean())
            optimizer.step()
            amp.status(optimizer)  # on a GPU, lets the answers arrive
        return bits(model.state_dict())

    (watched, warned), (unwatched, quiet) = both_ways(run, monkeypatch)
    assert (warned, quiet) == (1, 0)
    assert watched == unwatched
