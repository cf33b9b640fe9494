"""Models and losses that crashed under Apex get float32's gradients, and train."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune, rnn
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


def test_pruning_mid_run(like_float32):
    def script(run):
        model, optimizer = run.setup()
        run.train(model, optimizer)
        prune.custom_from_mask(model[0], "weight", run.random(0, 8, 6) > 0)
        run.train(model, optimizer)
        prune.remove(model[0], "weight")
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script)


def test_a_lazy_module_must_be_built_before_it_gets_masters(like_float32):
    def script(run):
        model = nn.LazyLinear(3, device=run.device)
        optimizer = sgd(model.parameters())
        if run.level in ("O2", "O5"):
            with pytest.raises(RuntimeError, match=r"(?i)lazy.*forward"):
                run.initialize(model, optimizer)
            run.loss(model)
            assert model.weight.dtype == torch.float32
        run.initialize(model, optimizer)
        run.loss(model)
        model.start = run.model(lambda: nn.Linear(6, 3)).start
        model.load_state_dict(model.start)
        run.train(model, optimizer)
        return run.moved(model)

    like_float32(script)


class Spectral(nn.Linear):
    """Has a complex parameter, as Fourier layers do."""

    def __init__(self):
        super().__init__(6, 3)
        self.filter = nn.Parameter(torch.randn(6, dtype=torch.complex64))

    def forward(self, x):
        return super().forward((x.float() * self.filter).abs().to(x.dtype))


def test_a_complex_parameter(like_float32):
    def script(run):
        model, optimizer = run.setup(sgd, Spectral)
        run.overflow(model, optimizer)
        run.train(model, optimizer)
        return {name: torch.view_as_real(t) if t.is_complex() else t for name, t in run.moved(model).items()}

    like_float32(script, loss_scale="dynamic")
