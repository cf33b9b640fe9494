import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils.rnn import pack_padded_sequence

import shim as amp
from shim.core.model import prepare as models
from shim.core.policy import LEVELS, OptionError, resolve

H, S = torch.float16, torch.float32


def prepare(model, policy="O2", allow_half=False):
    """Returns the refusals and the narrowed parameters."""
    policy = LEVELS.get(policy, policy)
    refusals, narrowed = [], []
    models.check(model, policy, refusals.append, allow_half)
    if not refusals:
        models.prepare(model, policy, lambda *pair: narrowed.append(pair))
    return refusals, narrowed


def dtypes(model):
    return [tensor.dtype for tensor in (*model.parameters(), *model.buffers())]


def test_parameters_keep_identity_layout_ties_and_gradients(device):
    model = nn.Sequential(nn.Conv2d(2, 2, 3, bias=False), nn.Conv2d(2, 2, 3, bias=False))
    model.to(device, memory_format=torch.channels_last)
    weight = model[1].weight = model[0].weight
    model[0].register_buffer("table", torch.ones(2, device=device))
    model[1].register_buffer("table", model[0].table)
    weight.grad = torch.ones_like(weight)
    before = weight.detach().clone()
    _, [(narrowed, original)] = prepare(model)
    assert narrowed is weight is model[0].weight is model[1].weight
    assert model[0].table is model[1].table
    assert (weight.dtype, weight.grad.dtype, model[0].table.dtype) == (H, H, H)
    assert weight.stride() == original.stride() == before.stride()
    assert torch.equal(original, before)
    assert prepare(model) == ([], [])


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize(("level", "dtype"), [("O2", S), ("O3", H), ("O5", S)])
def test_batch_norms(level, dtype, affine, statistics, device):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, affine=affine, track_running_stats=statistics)).to(device)
    x = torch.linspace(-2, 2, 24, device=device).view(8, 3).sin()
    nn.init.eye_(model[0].weight)
    want = model(x)
    prepare(model, level)
    assert set(dtypes(model[1])) <= {dtype, torch.int64}
    torch.testing.assert_close(model(x), want, rtol=0, atol=3e-2)


def test_o0_makes_everything_float32_and_o1_changes_no_dtype():
    model = nn.Linear(1, 1).double()
    assert prepare(model, "O0") == ([], [])
    assert dtypes(model) == [S, S]
    model = nn.Linear(1, 1).double()
    prepare(model, "O1")
    assert dtypes(model) == [torch.float64] * 2


def test_a_buffer_that_is_trained_stays_the_same_leaf():
    model = nn.Linear(1, 1)
    alpha = torch.ones(1, requires_grad=True)
    model.register_buffer("alpha", alpha)
    prepare(model)
    assert (model.alpha is alpha, alpha.dtype, alpha.is_leaf) == (True, H, True)


def test_a_lazy_module_is_built_in_half():
    model = nn.Sequential(nn.LazyLinear(2))
    prepare(model)
    assert model(torch.ones(1, 3)).dtype == S
    assert dtypes(model) == [H, H]


def test_a_failed_cast_changes_nothing():
    class TooLarge(torch.Tensor):
        def to(self, *args):
            raise torch.OutOfMemoryError

    model = nn.Sequential(nn.Linear(1, 1), nn.Identity())
    model[1].register_buffer("table", torch.ones(1).as_subclass(TooLarge))
    with pytest.raises(torch.OutOfMemoryError):
        prepare(model)
    assert dtypes(model) == [S, S, S]
    assert "forward" not in vars(model)


@pytest.mark.parametrize("level", LEVELS)
def test_a_half_model_is_refused_unless_allowed(level):
    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1).half())
    [message], _ = prepare(model, level)
    assert "1.weight with type torch.float16" in message
    assert "allow_incoming_model_not_fp32" in message
    assert dtypes(model) == [S, S, H, H]
    assert prepare(model, level, allow_half=True)[0] == []


def test_weights_that_we_cast_are_welcome_again():
    first = nn.Sequential(nn.Linear(1, 1))
    prepare(first)
    borrower = nn.Linear(1, 1)
    borrower.weight = first[0].weight
    for model in (copy.deepcopy(first), copy.deepcopy(first[0]), nn.Sequential(first, nn.Linear(1, 1)), borrower):
        assert prepare(model)[0] == []
        assert set(dtypes(model)) == {H}
    assert prepare(nn.Sequential(first[0]), "O0")[0] != []


@pytest.mark.parametrize("other", ["O0", "O1", "O3", "O5", resolve("O2", refuse=print, cast_model_outputs=H)])
def test_other_settings_are_refused(other):
    model = nn.Linear(1, 1)
    prepare(model)
    with pytest.raises(OptionError, match="already initialized with other settings"):
        prepare(nn.DataParallel(model, device_ids=[0]) if other == "O0" else model, other)
    assert set(dtypes(model)) == {H}
    assert prepare(model, resolve("O2", refuse=print, scale=128.0, master_weights=False)) == ([], [])


def test_a_prepared_part_may_not_be_cast_again():
    part = nn.Linear(1, 1)
    prepare(part)
    with pytest.raises(OptionError, match="submodule 0 was already initialized"):
        prepare(nn.Sequential(part), "O5")
    assert prepare(nn.Sequential(part), "O1") == ([], [])


def test_wrapping_in_data_parallel_first_prepares_the_module(device):
    model = nn.Linear(2, 2).to(device)
    parallel = nn.DataParallel(model, device_ids=[0])
    prepare(parallel)
    x = torch.ones(1, 2, device=model.weight.device)
    assert parallel(x).dtype == model(x).dtype == S
    assert prepare(model) == ([], [])


def test_ddp_first_is_refused_only_if_a_dtype_would_change(one_rank):
    wrapped = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    for model in (wrapped, nn.Sequential(wrapped)):
        with pytest.raises(OptionError, match=r"Call amp\.initialize first"):
            prepare(model)
    assert dtypes(wrapped) == [S, S]
    amp.initialize(wrapped, opt_level="O1", verbosity=0)
    assert wrapped(torch.ones(1, 2)).dtype == H
    half = nn.Linear(2, 2)
    prepare(half)
    assert prepare(nn.parallel.DistributedDataParallel(half)) == ([], [])


def test_device_types():
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1, affine=False, device="meta"))
    assert models.device_types(model) == {"cpu"}
    assert models.device_types(model[1]) == {"meta"}
    assert models.device_types(model.append(nn.Linear(1, 1, device="meta"))) == {"cpu", "meta"}
    assert models.device_types(nn.ReLU()) == set()


class Packed(nn.LSTM):
    def forward(self, x):
        return super().forward(pack_padded_sequence(x[:, :, None].expand(-1, -1, 4), [6, 5, 3, 1]))[0].data


class Tied(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh() @ self.weight


def old_weight_norm(module):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return nn.utils.weight_norm(module)


BUILDERS = {
    "packed LSTM": lambda: Packed(4, 4, num_layers=2),
    "weight used twice": lambda: Tied(4, 4),
    "spectral norm": lambda: nn.Sequential(nn.utils.spectral_norm(nn.Linear(4, 4))),
    "spectral norm on the model itself": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "parametrized spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "weight norm": lambda: old_weight_norm(nn.Linear(4, 4)),
    "gradient penalty": lambda: nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 1)),
}


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("kind", BUILDERS)
def test_gradients_are_float32s_within_half_precision(kind, level, device):
    def gradients(level):
        torch.manual_seed(0)
        model = amp.initialize(BUILDERS[kind]().to(device), opt_level=level, verbosity=0)
        x = torch.randn(6, 4, device=device, requires_grad=True)
        loss = model(x).float().square().sum()
        if kind == "gradient penalty":
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].norm(dim=1).sub(1).square().mean()
        loss.backward()
        return torch.cat([p.grad.float().flatten() for p in model.parameters()])

    want, got = gradients("O0"), gradients(level)
    assert 0 < (got - want).norm() < 1e-2 * want.norm()


def test_a_batch_norm_without_affine_parameters_has_its_own_ones_cast(device):
    class Gained(nn.BatchNorm1d):
        def __init__(self):
            super().__init__(4, affine=False)
            self.gain = nn.Parameter(torch.ones(4))

        def forward(self, x):
            return super().forward(x) * self.gain

    model = amp.initialize(nn.Sequential(Gained(), nn.Linear(4, 2)).to(device), opt_level="O2", verbosity=0)
    assert (model[0].gain.dtype, model[0].running_var.dtype) == (torch.float16, torch.float32)
    assert model(torch.randn(3, 4, device=device)).isfinite().all()
