"""`torch.compile` round a whole training step compiles the script's work, and none of the loop's bookkeeping."""

import pytest
import torch
from torch import nn

import shim as amp
from shim.core.loop import restore
from shim.optimizers import FusedAdam, FusedSGD


class Net(nn.Module):
    """With a forward of its own, because torch 2.4 starts no graph in that of a `Sequential`."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2)

    def forward(self, x):
        return self.last(self.norm(self.first(x)).sin())


def train(device, level, wrap):
    torch.manual_seed(0)
    model = Net().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=1024, verbosity=0)

    def loss_of(x):
        return model(x).float().square().mean()

    @wrap
    def step(x, factor):
        optimizer.zero_grad()
        (probe,) = amp.grad(loss_of(x), model.first.weight, optimizer)
        with amp.scale_loss(loss_of(x) * factor, optimizer) as scaled:
            scaled.backward()
        ours = amp.clip_grad_norm_(optimizer, 0.5)
        # With `foreach` given, the eager run sums by torch's code too, and so in the same order.
        torchs = nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.25, foreach=False)
        logged = {name: master.grad.clone() for name, master in amp.named_master_params(model)}
        optimizer.step()
        amp.masters_to_weights(optimizer)
        amp.weights_to_masters(optimizer)
        return probe, ours, torchs, logged, amp.status(optimizer).loss_scale

    factors = torch.tensor([1, torch.inf, 1, 1], device=device)
    last = [step(torch.randn(2, 4, device=device), factor) for factor in factors][-1]
    status = amp.status(optimizer)
    assert (status.steps_taken, status.steps_skipped) == (3, 1)
    found = last, [master.detach().clone() for master in amp.master_params(optimizer)]
    restore.reset()
    return found


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # the compiler's own look
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_compiled_step_trains_as_an_eager_one(device, backend, level):
    torch.compiler.reset()
    operations = set()

    def run_as_traced(graph, _):
        operations.update(node.target for node in graph.graph.nodes)
        return graph

    compiled = train(device, level, torch.compile(backend=run_as_traced))
    assert "sin" in operations
    torch.testing.assert_close(compiled, train(device, level, lambda step: step), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "options"), [(FusedAdam, {}), (FusedAdam, {"scale": 4.0}), (FusedSGD, {})])
def test_a_fused_optimizer_steps_in_compiled_code_without_initialize(device, backend, kind, options):
    def stepped(wrap):
        weight = nn.Parameter(torch.ones(4, device=device))
        optimizer = kind([weight], lr=0.1)

        @wrap
        def step():
            optimizer.step(**options)
            optimizer.zero_grad(set_to_none=False)

        for _ in range(3):
            weight.grad = weight.detach() * 2
            step()
        return weight

    torch.compiler.reset()
    compiled = stepped(torch.compile(backend="eager"))
    assert (compiled < 1).all()
    torch.testing.assert_close(compiled, stepped(lambda step: step), rtol=0, atol=0)
