import random
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shim as amp


def layer(gain=1.0):
    made = nn.Linear(4, 4)
    made.weight.data *= gain
    return made


class Squares(nn.Module):
    def forward(self, x):
        return x / (x * x).mean(-1, keepdim=True).sqrt() + (x * x).mean() * 1e-6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.inner, self.outer = nn.LayerNorm(4), layer(300), layer(3000)

    def forward(self, x):
        return x + self.outer(self.inner(self.norm(x)))


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = nn.Sequential(*(Block() for _ in range(4))), layer()

    def forward(self, x):
        self.last = self.blocks(x)
        return self.head(F.layer_norm(self.last, (4,)))


class OwnCode(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = layer(), layer()

    def forward(self, x):
        return self.second(self.first(x) * 1e6 / 1e6)


CASES = {
    "two layers": (lambda: nn.Sequential(layer(1e3), layer(1e3), nn.ReLU(), layer(1e-4), layer()), ("1", "3")),
    "no weights": (lambda: nn.Sequential(layer(1e3), Squares(), layer()), ("1",)),
    "a stack": (Stack, ("blocks.*.outer",)),
    "the model's own code": (OwnCode, ("first",)),
}


def run(build, level, device, keep="", gain=1.0):
    torch.manual_seed(0)
    model = build().to(device)
    exec(keep, {"amp": amp, "model": model})
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), opt_level=level, verbosity=0)
    with amp.diagnose(model) as diagnosis:
        loss = model(torch.randn(8, 4).to(device) * gain).float().mean()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
    return loss, diagnosis.findings


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("case", CASES)
def test_the_last_words_are_a_call_that_cures_the_overflow(case, level, device, capsys):
    build, patterns = CASES[case]
    loss, findings = run(build, level, device)
    assert not loss.isfinite()
    assert [finding.keep_float32 for finding in findings] == [patterns, patterns]
    printed = capsys.readouterr().out
    assert "This cures it" in printed
    cured, _ = run(build, level, device, keep=printed[printed.rindex("amp.keep_float32") :])
    torch.testing.assert_close(cured, run(build, "O0", device)[0], rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_inputs_beyond_half(level, device):
    _, findings = run(lambda: nn.Sequential(layer(1e-4), layer()), level, device, gain=1e6)
    assert findings[0].keep_float32 == ("0",)


def test_a_weight_that_the_cast_made_infinite(device):
    with pytest.warns(UserWarning, match="infinite"):
        _, findings = run(lambda: nn.Sequential(layer(1e6), nn.LayerNorm(4)), "O2", device)
    assert (findings[0].kind, findings[0].keep_float32) == ("weights", ("0",))
    assert "checkpoint" not in findings[0].message


def test_an_overflow_in_the_loss_is_cured_by_a_float32_output(device):
    def loss_and_findings(*keep):
        torch.manual_seed(0)
        model = nn.Sequential(layer(), layer(1e4), nn.ReLU()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        amp.initialize(amp.keep_float32(model, keep) if keep else model, optimizer, opt_level="O1", verbosity=0)
        with amp.diagnose(model) as diagnosis:
            output = model(torch.randn(8, 4).to(device))
            with amp.scale_loss(loss := (output * output).mean(), optimizer) as scaled:
                scaled.backward()
        return loss, diagnosis.findings

    loss, (finding,) = loss_and_findings()
    assert (loss.isinf(), finding.keep_float32) == (True, ("1",))
    assert loss_and_findings(*finding.keep_float32)[0].isfinite()


def test_a_steep_backward_is_cured(device):
    class Steep(nn.Module):
        def forward(self, x):
            return (x * 1e-3 * 1e-3 + 1e-3).reciprocal() * 10

    def findings(*keep):
        model = nn.Sequential(layer(), Steep()).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        amp.initialize(amp.keep_float32(model, keep) if keep else model, optimizer, opt_level="O3", verbosity=0)
        with (
            amp.diagnose(model) as diagnosis,
            amp.scale_loss(model(torch.ones(1, 4).to(device)).sum(), optimizer) as loss,
        ):
            loss.backward()
        return [(finding.kind, finding.keep_float32) for finding in diagnosis.findings], model[0].weight.grad

    assert findings()[0] == [("gradient", ("1",))]
    found, grad = findings("1")
    assert not found
    torch.testing.assert_close(grad, torch.full_like(grad, -10), rtol=0.01, atol=0)


class Root(nn.Module):
    def forward(self, x):
        return (-x.abs()).sqrt()


def test_no_call_is_offered_where_float32_fails_too(device, capsys):
    loss, findings = run(lambda: nn.Sequential(layer(), Root()), "O2", device)
    assert loss.isnan()
    assert findings[0].module == "1"
    assert "keep_float32" not in capsys.readouterr().out


def test_a_model_that_cannot_be_copied_gets_an_untried_call(device, capsys):
    def build():
        model = CASES["no weights"][0]()
        model.lock = threading.Lock()
        return model

    assert run(build, "O2", device)[1][0].keep_float32 == ("1",)
    assert "first thing to try" in capsys.readouterr().out


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.draws = nn.Sequential(nn.Dropout(0.1), nn.BatchNorm1d(4), layer(1e3), layer(1e3)), []

    def forward(self, x):
        self.draws.append(random.random())
        return self.body(x)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_the_search_leaves_no_trace(level, device):
    def trace(watched):
        torch.manual_seed(0)
        random.seed(0)
        model, heard = amp.initialize(Stateful().to(device), opt_level=level, verbosity=0), []
        model.body.register_forward_hook(lambda *_: heard.append(1))
        diagnosis = amp.diagnose(model) if watched else None
        model(torch.randn(8, 4, device=device))
        assert not watched or "This cures it" in diagnosis.findings[0].message
        draws = random.random(), torch.rand(1).item(), torch.rand(1, device=device).item()
        return model.draws, heard, draws, model.body[1].running_var.tolist(), type(F.linear)

    assert trace(False) == trace(True)
