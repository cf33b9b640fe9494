import copy
import io

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shim as amp
from shim import keeping
from shim.core.casts import mixed
from shim.core.model.restore import restore

H, S = torch.float16, torch.float32
LEVELS = ["O0", "O1", "O2", "O3", "O4", "O5"]


def initialize(model, level, *names):
    if names:
        amp.keep_float32(model, *names)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    return amp.initialize(model, optimizer, opt_level=level, loss_scale=1.0, verbosity=0)


def seeded(build, device):
    torch.manual_seed(0)
    return build().to(device)


def stack():
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4))


def dtypes_made(model, *inputs):
    seen = {}
    for name, module in model.named_children():
        module.register_forward_hook(lambda _, args, out, name=name: seen.update({name: out.dtype}))
    model(*inputs)
    return seen


def assert_like_float32(model, plain, *inputs, tolerance=0.01):
    """The outputs and the whole gradient, each relative to its norm."""
    results = []
    for each in (model, plain):
        with amp.disable_casts() if each is plain else torch.enable_grad():
            output = each(*inputs).float()
        weights = torch.linspace(-1, 2, output.numel(), device=output.device).view(output.shape)
        grads = torch.autograd.grad((output * weights).sum(), list(each.parameters()))
        results.append((output, torch.cat([grad.float().flatten() for grad in grads])))
    for got, want in zip(*results, strict=True):
        assert (got - want).norm() <= tolerance * want.norm()


@pytest.mark.parametrize("level", LEVELS)
def test_a_kept_model_gives_float32s_very_results(level, device):
    model, x = seeded(stack, device), torch.randn(5, 4, device=device) * 1e5
    want = model(x)
    initialize(model, level, "*")
    assert torch.equal(model(x), want)


@pytest.mark.parametrize("level", LEVELS[1:])
def test_only_the_named_parts_are_float32_and_they_train(level, device):
    model, optimizer = initialize(seeded(stack, device), level, "1")
    half = torch.bfloat16 if level in ("O4", "O5") else H
    x = torch.randn(5, 4, device=device)
    made = dtypes_made(model, x)
    assert (made["0"], made["1"], made["3"]) == (half, S, half)
    assert (model[0].weight.dtype, model[1].weight.dtype) == (S if level in ("O1", "O4") else half, S)
    with amp.scale_loss(model(x).float().square().mean(), optimizer) as loss:
        loss.backward()
    want = model[1].weight - 0.01 * model[1].weight.grad
    optimizer.step()
    torch.testing.assert_close(model[1].weight, want)


@pytest.mark.parametrize("level", ["O1", "O2", "O3"])
@pytest.mark.parametrize("names", [["1"], ["1", "2"], ["1.weight"], ["[12]"]])
def test_a_value_beyond_half_reaches_the_norm_that_shrinks_it(level, names, device):
    model, x = seeded(stack, device), torch.randn(5, 4, device=device)
    model[1].weight.data *= 1e6
    plain = copy.deepcopy(model)
    initialize(model, level, *names)
    assert_like_float32(model, plain, x)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_inputs_and_outputs_of_the_model_are_not_rounded_on_the_way(level, device):
    model, x = seeded(stack, device), torch.randn(5, 4, device=device) * 1e6
    model[3].weight.data *= 1e6
    want = model(x)
    initialize(model, level, "0", "1", "3")
    torch.testing.assert_close(model(x), want)


class Mixed(nn.Module):
    """Hands the result of `first` to one of the things that refuse mixed dtypes."""

    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(4, 4), nn.Linear(4, 4), use

    def forward(self, x):
        a, b = self.first(x), self.second(x)
        if isinstance(self.use, nn.Module):
            result = self.use(a)
            return (result[0] if isinstance(result, tuple) else result) + b
        return self.use(a, b, self.second.weight)


def assigned(a, b, weight):
    b = b.clone()
    b[torch.tensor([True, False, True, False])] = a[:2]
    return b.index_add_(0, torch.arange(4, device=a.device), a)


USES = {
    "@": lambda: lambda a, b, w: a @ b + b @ a + a @ w.t(),
    "einsum": lambda: lambda a, b, w: torch.einsum("ij,jk->ik", [a, b]),
    "addmm": lambda: lambda a, b, w: torch.addmm(w[0], a, mat2=w) + a[None].bmm(b[None])[0],
    "tied": lambda: lambda a, b, w: F.linear(a, w) + b,
    "attention": lambda: lambda a, b, w: F.scaled_dot_product_attention(a[None], a[None], b[None], a[None]),
    "assignment": lambda: assigned,
    "lerp": lambda: lambda a, b, w: torch.lerp(a, b, 0.3),
    "loss": lambda: lambda a, b, w: F.binary_cross_entropy(a.sigmoid(), b.sigmoid()) + F.mse_loss(b, a),
    "other losses": lambda: lambda a, b, w: F.smooth_l1_loss(b, a) + F.huber_loss(a, b) + F.l1_loss(b, a),
    "checkpoint": lambda: lambda a, b, w: checkpoint(F.linear, a, w, use_reentrant=False) + b,
    "convolution": lambda: nn.Conv1d(4, 4, 1),
    "transposed": lambda: nn.ConvTranspose1d(4, 4, 1),
    "prelu": nn.PReLU,
    "group norm": lambda: nn.GroupNorm(1, 4),
    "rms norm": lambda: nn.RMSNorm(4, eps=1e-5),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "lstm": lambda: nn.LSTM(4, 4),
    "cell": lambda: nn.GRUCell(4, 4),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0),
}


@pytest.mark.parametrize("level", ["O1", "O3"])
@pytest.mark.parametrize("use", USES)
def test_half_code_takes_what_a_kept_part_made(use, level, device):
    model, plain = (seeded(lambda: Mixed(USES[use]()), device) for _ in range(2))
    initialize(model, level, "first")
    assert_like_float32(model, plain, torch.randn(4, 4, device=device))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_transformer_layer_uses_its_kept_part_in_evaluation(level, device):
    layer = seeded(lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), device).eval()
    layer.linear2.weight.data *= 1e6
    x = torch.randn(2, 3, 4, device=device)
    with torch.no_grad():
        want = layer(x)
        initialize(layer, level, "linear2")
        torch.testing.assert_close(layer(x), want, atol=0.02, rtol=0)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("copier", [lambda model: model, copy.deepcopy])
def test_a_kept_layer_whose_weight_its_parent_applies(level, copier, device):
    attention, x = seeded(lambda: nn.MultiheadAttention(4, 2), device), torch.randn(3, 4, device=device)
    attention.out_proj.weight.data *= 1e6
    want = attention(x, x, x)[0]
    got = copier(initialize(attention, level, "out_proj")[0])(x, x, x)[0]
    assert (got - want).norm() < 0.01 * want.norm()


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.heads = nn.Linear(4, 4), nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        self.projection = nn.Parameter(torch.randn(4, 4) * 1e6)
        self.register_buffer("table", torch.randn(4, 4) * 1e6)
        self.heads[1].weight = self.heads[0].weight

    def forward(self, x):
        x = self.layer(x)
        return x @ self.projection.t() + F.linear(x, self.table) + self.heads[0](x) + self.heads[1](x)


def pickled(model):
    file = io.BytesIO()
    torch.save(model, file)
    amp._amp_state.handle._deactivate()
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("copier", [lambda model: model, copy.deepcopy, pickled])
def test_single_tensors_are_kept_and_products_with_them_are_float32(level, copier, device):
    model = seeded(Holder, device)
    plain = copy.deepcopy(model)
    model = copier(initialize(model, level, "projection", "table")[0])
    x = torch.randn(3, 4, device=device)
    assert (model(x) - plain.double()(x.double())).norm() < 0.01 * model(x).norm()
    assert torch.equal(model.table, plain.table.float())
    assert model.layer.weight.dtype == (S if level == "O1" else H)


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("name", ["heads", "heads.0", "module.heads.1.weight"])
def test_lists_ties_and_wrappers(level, name, device):
    model = seeded(Holder, device)
    initialize(nn.DataParallel(model), level, name, "projection", "table")
    x = torch.randn(3, 4, device=device).half()
    for head in model.heads:
        torch.testing.assert_close(head(x), F.linear(x.double(), head.weight.double(), head.bias.double()).float())


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.needs_torch(2, 8)
def test_the_model_compiles_whole(level, device):
    model, x = seeded(stack, device), torch.randn(5, 4, device=device)
    model[1].weight.data *= 1e6
    initialize(model, level, "1")
    torch.testing.assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x), model(x))


@pytest.mark.parametrize(
    ("name", "near"), [("haeds", "'heads'"), ("Table", "'table'"), ("bias", r"'heads\.\*\.bias'"), ("zzz", "'layer'")]
)
def test_a_pattern_that_matches_nothing_lists_names_and_keeps_nothing(name, near):
    model = Holder()
    with pytest.raises(RuntimeError, match=f"'{name}' matches no module.* of Holder.*{near}"):
        amp.keep_float32(model, "layer", name)
    initialize(model, "O2", "projection", "table")
    assert model.layer.weight.dtype == H


def test_a_kept_layer_that_is_added_later(device):
    model, x = seeded(stack, device), torch.randn(5, 4, device=device)
    plain = copy.deepcopy(model)
    amp.initialize(model, opt_level="O2", verbosity=0)
    plain.insert(1, nn.Linear(4, 4).to(device))
    model.insert(1, amp.keep_float32(copy.deepcopy(plain[1]), "*"))
    amp.initialize(model, opt_level="O2", verbosity=0)
    assert model[1].weight.dtype == S
    assert_like_float32(model, plain, x)


def test_other_mistakes_are_named():
    model = stack()
    with pytest.raises(RuntimeError, match="needs a model and a name"):
        amp.keep_float32(model)
    with pytest.raises(TypeError, match=r"takes names.*got a Linear"):
        amp.keep_float32(model, model[0])
    initialize(model, "O2", ["0", " 1 "])
    assert amp.keep_float32(model, "0") is model
    with pytest.raises(RuntimeError, match=r"initialized already.*amp.restore"):
        amp.keep_float32(model, "3")


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
def test_a_scripted_part_is_kept_whole_or_not_at_all():
    def build():
        return nn.Sequential(nn.Linear(4, 4), torch.jit.script(stack()), torch.jit.script(stack()))

    with pytest.raises(RuntimeError, match="'1', which is TorchScript"):
        initialize(build(), "O2", "1.0")
    model, x = seeded(build, "cpu"), torch.randn(5, 4)
    want = model(x)
    initialize(model, "O2", "1")
    torch.testing.assert_close(model(x), want, atol=0.01, rtol=0)
    assert {weight.dtype for weight in model[1].parameters()} == {S}


def test_the_flag_needs_a_match_in_one_model_of_this_call_or_an_earlier_one(monkeypatch):
    monkeypatch.setattr(keeping, "_matched", set())
    monkeypatch.setenv("SHIM_KEEP_FLOAT32", "3, use")
    first, second = stack(), Mixed(nn.PReLU())
    with pytest.raises(RuntimeError, match="--keep-float32: 'use' matches no"):
        amp.initialize(first, opt_level="O2", verbosity=0)
    assert first[0].weight.dtype == S
    for models in ([first, second], first, nn.Linear(2, 2)):
        amp.initialize(models, opt_level="O2", verbosity=0)
    assert [layer.weight.dtype for layer in (first[0], first[3], second.first, second.use)] == [H, S, H, S]


def test_the_request_outlasts_restore_and_torch_is_as_it_was():
    linear, model = F.linear, stack()
    amp.initialize(amp.keep_float32(model, "1"), opt_level="O2", verbosity=0)
    restore(model)
    assert F.linear is linear
    assert not mixed.operands.is_applied
    assert torch.backends.mha.get_fastpath_enabled()
    amp.initialize(model, opt_level="O1", verbosity=0)
    assert dtypes_made(model, torch.ones(1, 4)) == {"0": H, "1": S, "2": S, "3": H}
