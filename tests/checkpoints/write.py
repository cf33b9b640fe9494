"""Write this version's checkpoints, for later versions to load: `python -m tests.checkpoints.write`.

A file that has been released is never written again, and the model and optimizers here never change.
"""

import copy
import math
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import shim as amp
from shim import optimizers

LEVELS = ("O1", "O2", "O5")
# A large eps keeps the steps smooth in the gradient, so that other hardware's rounding stays a small error.
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.1, momentum=0.9),
    "AdamW": partial(torch.optim.AdamW, lr=0.02, eps=0.02),
    "FusedSGD": partial(optimizers.FusedSGD, lr=0.1, momentum=0.9, dampening=0.1),
    "FusedAdam": partial(optimizers.FusedAdam, lr=0.02, eps=0.02),
    "FusedLAMB": partial(optimizers.FusedLAMB, lr=0.02, eps=0.02),
    "FusedNovoGrad": partial(optimizers.FusedNovoGrad, lr=0.02),
    "FusedAdagrad": partial(optimizers.FusedAdagrad, lr=0.05, eps=0.02),
}


def build(name, device):
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 2)).to(device)
    return model, OPTIMIZERS[name](model.parameters())


def initialize(model, optimizer, level):
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=1024, verbosity=0)


def train(model, optimizer, batches):
    for x, y in batches:
        optimizer.zero_grad()
        with amp.scale_loss(F.mse_loss(model(x), y), optimizer) as scaled:
            scaled.backward()
        optimizer.step()


def state(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "amp": amp.state_dict()}


def main():
    torch.manual_seed(0)
    batches = [(torch.randn(16, 4), 1 + 0.5 * torch.randn(16, 2)) for _ in range(6)]
    cases = {}
    for level in LEVELS:
        for name in OPTIMIZERS:
            model, optimizer = build(name, "cpu")
            initialize(model, optimizer, level)
            if level != "O5":  # a skip, so that the scale is not the initial one
                train(model, optimizer, [(batches[0][0], math.inf * batches[0][1])])
            train(model, optimizer, batches[:3])
            saved = copy.deepcopy(state(model, optimizer))
            train(model, optimizer, batches[3:])
            cases[f"{level}-{name}"] = {"saved": saved, "model": model.state_dict(), "amp": amp.state_dict()}
    with Path(__file__).with_name(f"{amp.__version__}.pt").open("xb") as file:
        torch.save({"batches": batches[3:], "cases": cases}, file)


if __name__ == "__main__":
    main()
