"""Written-out attention goes to the fused kernel only where that computes the same."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shim.graphs import attention
from tests.graphs.runs import Net, Run, compare, size

pytestmark = pytest.mark.usefixtures("generous")


def attending(weigh):
    def body(net, x):
        query, keys, values = net.project(x).view(2, 8, 3, 2, 8).permute(2, 0, 3, 1, 4)
        mask = torch.full((8, 8), -10000.0, dtype=x.dtype, device=x.device).triu(1)
        return net.last(torch.matmul(weigh(query @ keys.transpose(-1, -2), mask, query), values))

    return Net(body, project=nn.Linear(8, 48))


def bert(scores, mask, query, rate=0.0):
    return F.dropout(nn.functional.softmax(scores / 3 + mask, dim=-1).type_as(query), rate)


@pytest.mark.parametrize(
    "weigh, level, fuses",
    [
        (bert, "O1", True),
        (lambda scores, mask, query: (scores * 0.25).float().softmax(3).to(query.dtype), "O2", True),
        (lambda scores, mask, query: (scores + mask).softmax(-2), "O2", False),
        (lambda scores, mask, query: (scores + query).softmax(-1), "O2", False),
        (lambda scores, mask, query: ((scores + mask).softmax(-1), mask.zero_())[0], "O2", False),
    ],
    ids=["bert", "no mask", "another axis", "a learned bias", "a mask that changes"],
)
def test_what_is_fused(weigh, level, fuses, device, engine, capsys):
    compare(lambda run: run.train(attending(weigh), lambda net, step: size(net(run.batch(16, 8)))), device, level)
    said = capsys.readouterr().err
    assert ("fused attention" in said, "masks may differ" in said, "failed" in said) == (fuses, fuses, False)


def test_a_wrong_kernel_is_refused_despite_dropout(device, engine, monkeypatch, capsys):
    right = attention._attend
    monkeypatch.setattr(attention, "_attend", lambda operands, dtype, scale, rate: right(operands, dtype, 1.0, rate))
    net = lambda: attending(lambda *args: bert(*args, rate=0.5))  # noqa: E731
    compare(lambda run: run.train(net(), lambda net, step: size(net(run.batch(16, 8)))), device, "O2")
    assert "fused attention failed" in capsys.readouterr().err


def test_an_unforeseen_backward_pass_has_the_masks_of_its_forward(device, engine, capsys):
    run = Run(device, "O2", fast=True)
    net = run.train(attending(lambda *args: bert(*args, rate=0.5)), lambda net, step: size(net(run.batch(16, 8))))
    assert "runs with CUDA graphs, fused attention" in capsys.readouterr().err
    x, grads = run.batch(16, 8), []
    for retain in (False, True):
        torch.manual_seed(1)
        grads += torch.autograd.grad(100 * size(net(x)), net.project.weight, retain_graph=retain)
    torch.testing.assert_close(*grads, atol=4e-3, rtol=4e-3)
