"""What sound scripts do that looks like a fault, or that gets in a watcher's way. Each is slots of `loop.write`."""

O1 = 'opt_level="O1"'
DEEP = "nn.Sequential(*(m for _ in range(24) for m in (nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU())))"
BLOCK = "with amp.scale_loss(loss, optimizer) as scaled_loss:\n    scaled_loss.backward()"
CLOSURE = """
model.eval()  # L-BFGS takes differences of gradients, so it needs the same function each time
inputs, targets = batch()


def closure():
    optimizer.zero_grad()
    loss = F.mse_loss(model(inputs), targets)
    with amp.scale_loss(loss, optimizer) as scaled_loss:
        scaled_loss.backward()
    return loss


step_with = optimizer.step
optimizer.step = lambda: step_with(closure)
"""
WORKERS = """
import random

import numpy


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 64 * 12

    def __getitem__(self, index):
        return torch.tensor(numpy.random.randn(16) * random.random(), dtype=torch.float32, device="cpu")


def batches():
    while True:
        with torch.device("cpu"):
            epoch = list(torch.utils.data.DataLoader(Points(), 64, shuffle=True, num_workers=2))
        yield from epoch


stream = batches()
"""
RECURRENT = """
class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(8, 8, 32))[0].flatten(0, 1)
"""
CHECKPOINTED = """
from torch.utils.checkpoint import checkpoint


class Recomputed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=True)
"""
EXPERTS = """
class Experts(nn.ModuleList):
    def forward(self, x):
        gate, *experts = self
        share, chosen = gate(x).softmax(-1).max(-1, keepdim=True)
        return x + sum((chosen == k) * share * expert(x) for k, expert in enumerate(experts))
"""
QUANTIZED = """
class Quantize(nn.Module):
    def forward(self, x):
        return x + ((4 * x).round() / 4 - x).detach()
"""
LAYER_DROP = """
class Sometimes(nn.Linear):
    def forward(self, x):
        return x + super().forward(x) if torch.rand(()) < 0.5 else x
"""
SAMPLED = """
class Sample(nn.Module):
    def forward(self, x):
        return x + 0.3 * torch.randn_like(x) + F.gumbel_softmax(x)
"""
ADVERSARIAL = f"""
{BLOCK}
kept, direction = model.stem.weight.data.clone(), model.stem.weight.grad.float()
if direction.norm().isfinite():
    model.stem.weight.data.add_(0.1 * direction / direction.norm())
loss = F.mse_loss(model(x), y)
{BLOCK}
model.stem.weight.data = kept
"""
QUEUE = """
with torch.no_grad():
    model.queue.copy_(torch.cat([model.queue[64:], F.normalize(model(x))]))
"""
LATER_GROUP = """
if step == 4:
    optimizer.add_param_group({"params": model.body.parameters()})
model.zero_grad()
"""
LOGS = """
history.append(loss.detach())
total += loss.detach()
norms[step % 8] = model.head.weight.grad.float().norm()
"""

HABITS = {
    "LBFGS": dict(options=O1, optimizer="LBFGS(model.parameters(), 0.1, max_iter=2)", after_initialize=CLOSURE),
    "LARC": dict(before_initialize="from apex.parallel.LARC import LARC\noptimizer = LARC(optimizer)"),
    "loader workers": dict(definitions=WORKERS, loss="F.mse_loss(model(x + next(stream).to(x.device)), y)"),
    "LSTM with dropout": dict(definitions=RECURRENT, layer="Recurrent(32, 32, 2, dropout=0.3)"),
    "checkpointing": dict(definitions=CHECKPOINTED, layer="Recomputed(nn.Linear(32, 32), nn.Dropout())"),
    "routing to experts": dict(definitions=EXPERTS, layer="Experts([nn.Linear(32, n) for n in (3, 32, 32, 32)])"),
    "quantized activations": dict(definitions=QUANTIZED, layer="Quantize()"),
    "layer drop": dict(definitions=LAYER_DROP, layer="Sometimes(32, 32)"),
    "sampling": dict(definitions=SAMPLED, layer="Sample()"),
    "a bias before a batch norm": dict(
        layer="nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))", optimizer="Adam(model.parameters())"
    ),
    "a deep, chaotic network": dict(layer=DEEP),
    "a tiny learning rate": dict(optimizer="AdamW(model.parameters(), 1e-6)"),
    "a learning rate on the edge": dict(optimizer="SGD(model.parameters(), 0.3, momentum=0.9)"),
    "a perturbation that is taken back": dict(backward=ADVERSARIAL),
    "a queue of features": dict(
        before_initialize="model.register_buffer('queue', torch.zeros(256, 4))", after_step=QUEUE
    ),
    "logs in tensors": dict(
        after_initialize="history, total, norms = [], torch.zeros(()), torch.zeros(8)", after_step=LOGS
    ),
    "a layer that is unfrozen later": dict(
        before_initialize="model.body.requires_grad_(False)", after_step="model.body.requires_grad_(step >= 4)"
    ),
    "a group that is added later": dict(
        optimizer="SGD(model.head.parameters(), 0.05)",
        after_step=LATER_GROUP,
    ),
    "weights clamped in place": dict(after_step="with torch.no_grad():\n    model.body.weight.clamp_(-0.1, 0.1)"),
    "torch's averaged model": dict(
        before_initialize="average = torch.optim.swa_utils.AveragedModel(model, avg_fn=lambda a, b, n: (a + b) / 2)",
        after_step="average.update_parameters(model)",
    ),
    "a best copy": dict(
        after_initialize="best = copy.deepcopy(model)", after_step="best.load_state_dict(model.state_dict())"
    ),
    "a frozen teacher": dict(
        before_initialize="teacher = amp.initialize(Net().eval().requires_grad_(False), opt_level='O2')",
        loss="F.mse_loss(model(x), y + teacher(x))",
    ),
    "weight norm": dict(layer="nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))"),
    "a compiled model": dict(options=O1, after_initialize="model = torch.compile(model, backend='aot_eager')"),
    "a short script": dict(loop="range(3)"),
}
