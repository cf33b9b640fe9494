"""Models and losses that crashed under Apex get float32's gradients, and train."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

from tests.faults.runs import sgd


def two_steps(run, build, loss, make=sgd):
    model, optimizer = run.setup(make, build)
    for batch in range(2):
        optimizer.zero_grad()
        for part in range(2):
            run.backward(loss(run, model, 2 * batch + part), optimizer)
        grads = run.grads(optimizer)
        optimizer.step()
    return grads, run.moved(model)


def usual_loss(run, model, batch):
    return run.loss(model, batch)


@pytest.mark.parametrize("scaled", [False, True], ids=["autograd.grad", "amp.grad"])
@pytest.mark.parametrize("of", ["input", "weights"])
def test_gradient_penalty(of, scaled, like_float32):
    def loss(run, model, batch):
        x = run.random(batch, 16, 6).requires_grad_()
        error = run.error(model(x), batch)
        grad = run.grad if scaled else torch.autograd.grad
        slopes = grad(error, [x] if of == "input" else list(model.parameters()), create_graph=True)
        return error + (8 if of == "input" else 0.2) * sum(slope.float().square().sum() for slope in slopes)

    like_float32(lambda run: two_steps(run, None, loss))


class Tied(nn.Module):
    def __init__(self, sparse=False, tie=True):
        super().__init__()
        self.embedding, self.decoder = nn.Embedding(12, 6, sparse=sparse), nn.Linear(6, 12)
        if tie:
            self.embedding.weight = self.decoder.weight

    def forward(self, x):
        ids = (torch.arange(16, device=x.device) + (x[0, 0] > 0)) % 7  # some repeated, and some never used
        return self.decoder(self.embedding(ids).tanh())


@pytest.mark.parametrize("sparse", [False, True])
def test_tied_weights(sparse, like_float32):
    like_float32(lambda run: two_steps(run, lambda: Tied(sparse), usual_loss))


class Recompute(torch.autograd.Function):
    """Checkpointing written by hand."""

    @staticmethod
    def forward(context, function, x):
        context.function = function
        context.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(context, grad):
        x = context.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = context.function(x)
        output.backward(grad)
        return None, x.grad


CHECKPOINTS = {
    "reentrant": lambda function, x: checkpoint(function, x, use_reentrant=True),
    "non-reentrant": lambda function, x: checkpoint(function, x, use_reentrant=False),
    "by hand": Recompute.apply,
}


class Checkpointed(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.first, self.last = kind, nn.Linear(6, 8), nn.Linear(8, 3)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Tanh())

    def forward(self, x):
        through = CHECKPOINTS[self.kind]
        return self.last(through(self.block, through(self.block, self.first(x))))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_activation_checkpointing(kind, like_float32):
    like_float32(lambda run: two_steps(run, lambda: Checkpointed(kind), usual_loss))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_packed_input_to_an_rnn(kind, like_float32):
    def loss(run, model, batch):
        packed = rnn.pack_padded_sequence(run.random(batch, 5, 3, 6), [2, 5, 3], enforce_sorted=False)
        output, _ = model(packed)
        return run.error(rnn.pad_packed_sequence(output)[0], batch)

    like_float32(lambda run: two_steps(run, lambda: kind(6, 8, num_layers=2), loss))


@pytest.mark.parametrize(
    "norm",
    [nn.utils.spectral_norm, parametrizations.spectral_norm, parametrizations.weight_norm],
    ids=["spectral hook", "spectral parametrization", "weight norm"],
)
@pytest.mark.parametrize("outermost", [False, True])
def test_normalized_weights(norm, outermost, like_float32):
    def build():
        return norm(nn.Linear(6, 3)) if outermost else nn.Sequential(norm(nn.Linear(6, 8)), nn.Tanh(), nn.Linear(8, 3))

    like_float32(lambda run: two_steps(run, build, usual_loss))


SPARSE = {
    "SGD": lambda params: torch.optim.SGD(params, lr=0.5),
    "momentum": sgd,
    "SparseAdam": lambda params: torch.optim.SparseAdam(list(params)[:1], eps=0.05),
}


@pytest.mark.parametrize("name", SPARSE)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")  # from torch's own optimizers
def test_sparse_embeddings_with_an_overflow(name, like_float32):
    def script(run):
        model, optimizer = run.setup(SPARSE[name], lambda: Tied(sparse=True, tie=False))
        run.overflow(model, optimizer)
        for batch in range(2):
            optimizer.zero_grad()
            run.backward(run.loss(model, batch), optimizer)
            run.backward(run.loss(model, batch + 2), optimizer)
            assert run.params(optimizer)[0].grad.is_sparse
            optimizer.step()
        return run.moved(model)

    like_float32(script, loss_scale="dynamic")
