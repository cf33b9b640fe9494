"""360 training programs against what Apex did at every step.

programs.jsonl.gz and checkpoints.pt were recorded from NVIDIA Apex e13873de, with its CUDA kernels, on an H100.
"""

import copy
import functools
import gzip
import json
from pathlib import Path

import pytest
import torch
from torch import nn

import shim as amp
from shim.parallel.LARC import LARC

DATA = Path(__file__).parent
PROGRAMS = [json.loads(line) for line in gzip.decompress((DATA / "programs.jsonl.gz").read_bytes()).splitlines()]


@functools.cache
def checkpoints(device):
    return torch.load(DATA / "checkpoints.pt", map_location=device, weights_only=True)


class RecordedModel(nn.Module):
    """The model of the recordings. Its output is linear in the weights, so gradients are the same on any device."""

    def __init__(self, number):
        super().__init__()
        for name, value in (("weight", torch.tensor([[4, -10, 6]]) + number), ("unused", [8]), ("frozen", [8])):
            self.register_parameter(name, nn.Parameter(torch.as_tensor(value) / 8, requires_grad=name != "frozen"))
        self.norm = nn.BatchNorm1d(2)
        self.norm.register_parameter("bias", None)

    def forward(self, x):
        product = nn.functional.linear(x, self.weight)
        return product.float().sum() + self.norm.weight.float().mul(x[0, :2].float()).sum()


class Player:
    """Has a method for each operation that the programs use."""

    def __init__(self, program, device):
        self.program, self.device = program, device
        self.expected = iter(program["apex"])
        options = program["initialize"]
        self.half_state = options["opt_level"] == "O3" or options.get("master_weights") is False
        self.build()

    def build(self):
        self.nets = [RecordedModel(i).to(self.device) for i in range(self.program["models"])]
        self.steppers = []
        for spec in self.program["optimizers"]:
            kind = getattr(amp.optimizers, spec["kind"], None) or getattr(torch.optim, spec["kind"])
            optimizer = kind(list(map(self.group_of, spec["models"])), **spec["options"])
            self.steppers.append(LARC(optimizer, **spec["larc"]) if spec.get("larc") else optimizer)
        amp.initialize(self.nets, self.steppers, verbosity=0, **self.program["initialize"])

    def group_of(self, model):
        return {"params": self.nets[model].parameters(), "lr": 1 / (16 << model)}

    def compare(self, what, tensors, recorded, tolerance):
        tolerance = 1e-2 if self.half_state else tolerance
        for tensor, values in zip(tensors, recorded, strict=True):
            if values is None:
                assert tensor is None, what
            elif values != "any":  # what an overflow leaves is not defined
                got, want = tensor.detach().to("cpu", torch.float64).flatten(), torch.tensor(values).double()
                assert ((got - want).abs() <= tolerance * want.abs().clamp(min=0.25)).all(), (what, got, want)

    def zero(self, how):
        for owner in self.steppers if how == "optimizer" else self.nets:
            owner.zero_grad(**({"set_to_none": False} if how == "in place" else {}))

    def backward(self, models, optimizers, x, loss_id, delay_unscale, poison):
        batch = torch.tensor([x], device=self.device)
        loss = torch.stack([self.nets[i](batch) for i in models]).sum() / 16
        with amp.scale_loss(loss, [self.steppers[i] for i in optimizers], loss_id, None, delay_unscale) as scaled:
            scaled.backward()
            if poison:
                self.nets[poison[0]].get_parameter(poison[1]).grad.flatten()[0] = float(poison[2])

    def clip(self, optimizer, max_norm):
        nn.utils.clip_grad_norm_(amp.master_params(self.steppers[optimizer]), max_norm)

    def add_param_group(self, optimizer, model):
        self.steppers[optimizer].add_param_group(self.group_of(model))

    def scale_lr(self, optimizer, factor):
        for group in self.steppers[optimizer].param_groups:
            group["lr"] = group["lr"] * factor

    def load_scalers(self, state):
        amp.load_state_dict(state)

    def grads(self):
        self.compare("grads", [p.grad for p in amp.master_params(self.steppers)], next(self.expected)["grads"], 1e-5)

    def step(self):
        for optimizer in self.steppers:
            optimizer.step()
        apex, weights = next(self.expected), list(nn.ModuleList(self.nets).parameters())
        assert [list(entry.values()) for entry in amp.state_dict().values()] == apex["scalers"]
        assert [w.dtype for w in weights] == [{"h": torch.half, "f": torch.float}[code] for code in apex["dtypes"]]
        self.compare("weights", weights, apex["weights"], 1e-3)
        self.compare("masters", amp.master_params(self.steppers), apex["masters"], 1e-4)

    def resume(self):
        saved = copy.deepcopy(checkpoints(self.device)[self.program["name"]])
        self.build()
        for owner, state in zip(self.nets + self.steppers, saved["models"] + saved["optimizers"], strict=True):
            owner.load_state_dict(state)
        amp.load_state_dict(saved["amp"])


@pytest.mark.parametrize("program", PROGRAMS, ids=[program["name"] for program in PROGRAMS])
def test_same_results_as_apex(program, device, backend):
    player = Player(program, device)
    for operation, arguments in program["ops"]:
        getattr(player, operation)(**arguments)
    assert next(player.expected, None) is None
