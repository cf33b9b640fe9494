"""A step runs no Python code for each tensor."""

import sys

import pytest
import torch
from torch import nn

import shim as amp
from shim.graphs.gpu import no_collection

TRACED_STEP = 6  # the warnings' audits of steps 0, 1 and 3 are over by then


@no_collection()  # or the callbacks of other tests' garbage would count
def python_lines(pairs, device, level, build):
    model = nn.ModuleList(kind(2, 2) for kind in (nn.Linear, nn.BatchNorm1d) * pairs).to(device)
    optimizer = build(model.parameters())
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=4, verbosity=0)
    params, lines = list(model.parameters()), []

    def trace(frame, event, _):
        lines.append(event)
        return trace

    for step in range(TRACED_STEP + 1):
        optimizer.zero_grad()
        with amp.scale_loss(sum(p.float().sum() for p in params), optimizer) as scaled:
            scaled.backward()
            before = sys.gettrace()
            sys.settrace(trace if step == TRACED_STEP else before)
        amp.clip_grad_norm_(optimizer, 1)
        optimizer.step()
        optimizer.zero_grad()
        sys.settrace(before)
        params[0].sum().item()  # so that no answer from the device arrives in a later step by chance
    return len(lines)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize(
    "build",
    [lambda p: torch.optim.SGD(p, 0.1, 0.9), torch.optim.AdamW, amp.optimizers.FusedAdam, amp.optimizers.FusedLAMB],
    ids=["SGD", "AdamW", "FusedAdam", "FusedLAMB"],
)
def test_from_backward_to_zero_grad_the_lines_run_do_not_grow_with_the_tensors(device, level, build):
    few, many = (python_lines(pairs, device, level, build) for pairs in (1, 101))
    assert 0 < many < few + 100  # one line a tensor would add 400
