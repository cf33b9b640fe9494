"""Running one script twice, eagerly and sped up, and comparing all that it leaves behind."""

import random

import numpy as np
import torch
from torch import nn

import shim as amp


class Net(nn.Module):
    """`body(net, x)` is its forward."""

    def __init__(self, body=None, **attributes):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)
        self.body = body or (lambda net, x: net.last(net.hidden(x)))
        for name, value in attributes.items():
            setattr(self, name, value)

    def hidden(self, x):
        return self.norm(self.first(x)).tanh()

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


class Run:
    """What a script is given: seeded generators, batches, and a way to prepare its models."""

    def __init__(self, device, level, fast):
        self.device, self.level, self.fast = device, level, fast
        self.models, self.kept = [], []
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)

    def prepare(self, model, **options):
        model.to(self.device)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.5, weight_decay=0.1)
        amp.initialize(model, optimizer, opt_level=self.level, verbosity=0, loss_scale=8.0, **options)
        self.models.append(amp.speed_up(model) if self.fast else model)
        return model, optimizer

    def batch(self, *shape):
        return torch.randn(shape or (6, 8), device=self.device)

    def backward(self, loss, optimizer, **options):
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward(**options)
        self.kept.append(loss.detach())

    def train(self, model, loss=None, steps=8, before=lambda step: None):
        """`loss(model, step)` defaults to one forward."""
        model, optimizer = self.prepare(model)
        for step in range(steps):
            before(step)
            optimizer.zero_grad()
            self.backward(loss(model, step) if loss else size(model(self.batch())), optimizer)
            optimizer.step()
        return model

    def left_behind(self):
        states = [{name: value.clone() for name, value in model.state_dict().items()} for model in self.models]
        draws = [random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), device=self.device).item()]
        return {"states": states, "kept": self.kept, "draws": torch.tensor(draws)}


def size(output):
    return (output.float() - 0.5).square().mean()


def compare(script, device, level="O0", tolerance=None):
    results = []
    for fast in (False, True):
        run = Run(device, level, fast)
        script(run)
        results.append(run.left_behind())
    tolerance = tolerance or (1e-5 if level == "O0" else 4e-3)
    torch.testing.assert_close(results[1], results[0], atol=tolerance, rtol=tolerance)
