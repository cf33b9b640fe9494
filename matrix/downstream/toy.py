"""A small classification task, and its training in plain float32 PyTorch to compare with."""

import socket

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

LEVELS = ["O0", "O1", "O2", "O3"]
#: The dtypes of a linear layer's weight and of its output.
DTYPES = {
    "O0": (torch.float32, torch.float32),
    "O1": (torch.float32, torch.float16),
    "O2": (torch.float16, torch.float16),
    "O3": (torch.float16, torch.float16),
}
#: Distance from the float32 run, as a share of the distance that it moves the weights. O3 rounds every update.
TOLERANCE = {"O0": 1e-5, "O1": 5e-3, "O2": 5e-3, "O3": 5e-2}


class Probe(nn.Linear):
    """A linear layer that remembers the dtypes in which it last ran."""

    def forward(self, x):
        y = super().forward(x)
        self.dtypes = (self.weight.dtype, y.dtype)
        return y


def network(batch_norm=False):
    torch.manual_seed(0)
    return nn.Sequential(Probe(8, 16), nn.BatchNorm1d(16) if batch_norm else nn.Identity(), nn.Tanh(), Probe(16, 3))


def loader(batch_size=16, shuffle=False):
    features = torch.randn(64, 8, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(features, features[:, :3].argmax(1)), batch_size, shuffle=shuffle)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def flat(*states):
    return torch.cat([value.detach().float().cpu().flatten() for state in states for value in state.values()])


def float32_run(epochs=2, accumulation_steps=1, clip=None, batch_size=16, loss_factor=1):
    """The final weights of `network`, trained on `loader` by `sgd`."""
    model = network()
    optimizer = sgd(model)
    for step, (features, targets) in enumerate([*loader(batch_size)] * epochs, start=1):
        (nn.functional.cross_entropy(model(features), targets) * loss_factor).backward()
        if step % accumulation_steps == 0:
            if clip is not None:
                clip(model.parameters())
            optimizer.step()
            optimizer.zero_grad()
    return flat(model.state_dict())


def assert_follows(weights, expected, level):
    moved = (expected - flat(network().state_dict())).norm()
    assert (weights - expected).norm() / moved < TOLERANCE[level]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
