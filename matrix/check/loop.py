"""A small training script that seeds nothing and never ends, with slots for what a test wants to add."""

import re
import textwrap
from pathlib import Path

TEMPLATE = """\
import copy
import itertools
import sys

import torch
import torch.nn.functional as F
from apex import amp
from torch import nn

torch.set_default_device(sys.argv[1] if sys.argv[1:] else "cpu")
{definitions}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(16, 32, bias=False)
        self.norm = nn.BatchNorm1d(32)
        self.extra = {layer}
        self.body = nn.Linear(32, 32)
        self.head = nn.Linear(32, 4)

    def forward(self, x):
        x = self.extra(self.norm(self.stem(x)).relu())
        return self.head(F.dropout(self.body(x).tanh(), 0.1, self.training))


def batch():
    x = torch.randn(64, 16)
    return x, x[:, :4] + x[:, 4:8].sin()


model = Net()
optimizer = torch.optim.{optimizer}
{before_initialize}
model, optimizer = amp.initialize(model, optimizer, {options})
{after_initialize}
for step in {loop}:
    x, y = batch()
    optimizer.zero_grad()
    loss = {loss}
    {backward}
        {in_block}
    {before_step}
    optimizer.step()
    {after_step}
"""
DEFAULTS = dict(
    layer="nn.Identity()",
    optimizer="SGD(model.parameters(), 0.05, momentum=0.9)",
    options='opt_level="O2"',
    loop="itertools.count()",
    loss="F.mse_loss(model(x).float(), y)",
    backward="with amp.scale_loss(loss, optimizer) as scaled_loss:\n    scaled_loss.backward()",
)


def write(folder: Path, **slots: str) -> Path:
    def indented(found: re.Match) -> str:
        return textwrap.indent(filled(found[2]), found[1])

    def filled(slot: str) -> str:
        return textwrap.dedent({**DEFAULTS, **slots}.get(slot, "")).strip()

    assert all(f"{{{slot}}}" in TEMPLATE for slot in slots), slots
    source = re.sub(r"(?m)^( *)\{(\w+)\}$|\{(\w+)\}", lambda it: filled(it[3]) if it[3] else indented(it), TEMPLATE)
    path = folder / "train.py"
    path.write_text(source)
    return path
