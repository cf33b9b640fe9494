"""One training script, run in plain float32 PyTorch or through shim."""

import contextlib
import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

import shim as amp

SCALE = 1024.0  # low enough that only a planted overflow skips a step
#: Relative error in a tensor's norm: about 20 roundings of float16, and 10 of bfloat16.
TOLERANCE = {"O0": 1e-5, "O1": 1e-2, "O2": 1e-2, "O3": 1e-2, "O4": 4e-2, "O5": 4e-2}


def sgd(params):
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def adamw(params):
    return torch.optim.AdamW(params, lr=0.01, eps=0.05)  # a small eps would turn rounding near 0 into whole steps


def rmsprop(params):
    """An optimizer that takes its own step."""
    return torch.optim.RMSprop(params, lr=0.01, eps=0.05)


def snapshot(holder):
    return copy.deepcopy(holder.state_dict())


def assert_same(actual, expected):
    """Bit for bit, through any nesting."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_same(one, other)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    else:
        assert actual == expected


def assert_near(actual, expected, tolerance, where="result"):
    """Each tensor within `tolerance` of its own norm, so that small tensors count and zero stays zero."""
    if isinstance(expected, list | tuple):
        actual, expected = dict(enumerate(actual)), dict(enumerate(expected))
    if isinstance(expected, dict):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_near(actual[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, torch.Tensor):
        assert actual is not None and actual.shape == expected.shape, where
        actual, expected = (t.detach().to_dense().double() for t in (actual, expected))
        error, size = float((actual - expected).norm()), float(expected.norm())
        assert error <= tolerance * size, f"{where} is off by {error:.3g} in {size:.3g}"
    else:
        assert actual == expected, where


class Run:
    """With `level=None`, nothing here calls shim."""

    def __init__(self, level, device, **options):
        self.level, self.device, self.plain = level, device, level is None
        self.options = {"opt_level": level, "verbosity": 0, "max_loss_scale": SCALE, **options}

    def initialize(self, models, optimizers=None, **options):
        if not self.plain:
            amp.initialize(models, optimizers, **{**self.options, **options})

    def scale_loss(self, loss, optimizers, **options):
        return contextlib.nullcontext(loss) if self.plain else amp.scale_loss(loss, optimizers, **options)

    def backward(self, loss, optimizers, **options):
        with self.scale_loss(loss, optimizers, **options) as scaled:
            scaled.backward()

    def grad(self, loss, inputs, optimizers=(), **options):
        if self.plain:
            return torch.autograd.grad(loss, inputs, **options)
        return amp.grad(loss, inputs, optimizers, **options)

    def params(self, optimizer):
        if self.plain:
            return [param for group in optimizer.param_groups for param in group["params"]]
        return list(amp.master_params(optimizer))

    def grads(self, optimizer):
        return [None if p.grad is None else p.grad.detach().clone() for p in self.params(optimizer)]

    def model(self, build=None, seed=0):
        torch.manual_seed(seed)
        model = build() if build else nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3))
        model.to(self.device)
        model.start = {name: p.detach().clone() for name, p in model.named_parameters()}
        return model

    def setup(self, optimizer=sgd, build=None, seed=0, **options):
        model = self.model(build, seed)
        optimizer = optimizer(model.parameters())
        self.initialize(model, optimizer, **options)
        return model, optimizer

    def random(self, seed, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(self.device)

    def error(self, output, batch=0):
        return F.mse_loss(output, 1 + 0.5 * self.random(1000 + batch, *output.shape))

    def loss(self, model, batch=0):
        return self.error(model(self.random(batch, 16, 6)), batch)

    def train(self, model, optimizer, batches=range(3)):
        for batch in batches:
            optimizer.zero_grad()
            self.backward(self.loss(model, batch), optimizer)
            optimizer.step()

    def overflow(self, model, optimizer):
        """A step that a dynamic scale skips, and that float32 therefore leaves out."""
        if not self.plain:
            optimizer.zero_grad()
            self.backward(steep(self.loss(model)), optimizer)
            optimizer.step()

    def moved(self, model):
        """How far training has moved each weight. The weights themselves would hide an error in that."""
        state = model.state_dict()
        return {name: state[name] - start for name, start in model.start.items()}


def steep(loss):
    """The same finite loss, with an infinite gradient."""
    loss = loss.clone()
    loss.register_hook(lambda grad: grad * math.inf)
    return loss


class Lookahead(torch.optim.Optimizer):
    """As scripts have it: no `Optimizer.__init__`, shared groups, and slow weights written through `.data`."""

    def __init__(self, optimizer):
        self.optimizer, self.param_groups, self.defaults = optimizer, optimizer.param_groups, optimizer.defaults
        self.state, self.count = {}, 0

    def zero_grad(self, set_to_none=True):
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure=None):
        params = [param for group in self.param_groups for param in group["params"]]
        for param in params:
            self.state.setdefault(param, param.detach().clone())
        loss = self.optimizer.step(closure)
        self.count += 1
        for param in params if self.count % 2 == 0 else ():
            param.data.copy_(self.state[param].lerp_(param.data, 0.5))
        return loss
