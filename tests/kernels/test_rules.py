"""Every element-wise kernel against float64 arithmetic, on awkward tensors."""

import itertools
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from shim import kernels
from shim.kernels import AdagradSettings, AdamSettings, SgdSettings

pytestmark = pytest.mark.usefixtures("backend")
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
SHAPES = [(0,), (), (1,), (3,), (4,), (1025,), (8191,), (8192,), (8193,), (3, 0, 2), (2, 3, 5, 7), (20011,), (0,)]


def awkward(device, dtype, seed, layout):
    """One tensor of each shape. Equal layouts make equal strides."""
    generator = torch.Generator().manual_seed(seed)
    tensors = []
    for shape in SHAPES:
        values = torch.randn(shape, generator=generator).to(device, dtype)
        if layout == "unaligned":
            values = torch.empty(values.numel() + 1, dtype=dtype, device=device)[1:].view(shape).copy_(values)
        elif layout == "channels_last" and len(shape) == 4:
            values = values.contiguous(memory_format=torch.channels_last)
        elif layout == "strided":
            values = torch.empty((*shape, 2), dtype=dtype, device=device)[..., 0].copy_(values)
        tensors.append(values)
    return tensors


@pytest.fixture(params=["contiguous", "unaligned", "channels_last", "strided", "mixed"])
def make(request, device):
    seeds = itertools.count()

    def tensors(dtype=torch.float32):
        seed = next(seeds)
        layout = ["channels_last", "contiguous", "unaligned"][seed % 3] if request.param == "mixed" else request.param
        return awkward(device, dtype, seed, layout)

    return tensors


def wide(tensors):
    return [tensor.double() for tensor in tensors]


def assert_near(got, want):
    """Within a few roundings of float32, or the one rounding to half."""
    for tensor, exact in zip(got, want, strict=True):
        rtol = max(torch.finfo(tensor.dtype).eps, 4e-6)
        torch.testing.assert_close(tensor.double(), exact, rtol=rtol, atol=2e-6)


def scalar(value, device, dtype=torch.float32):
    return torch.full((), value, dtype=dtype, device=device)


@pytest.mark.parametrize("source", DTYPES, ids=str)
@pytest.mark.parametrize("target", DTYPES, ids=str)
def test_unscale_accumulates_and_measures(make, device, source, target):
    grads, outs, flag = make(source), make(target), scalar(0, device, torch.int32)
    earlier = [out if i % 2 else None for i, out in enumerate(outs)]
    want = [g / 8 + (o if i % 2 else 0) for i, (g, o) in enumerate(zip(wide(grads), wide(outs), strict=True))]
    norms = kernels.unscale(grads, earlier, outs, scalar(8, device), flag, norms=True)
    assert_near(outs, want)
    assert_near(norms, [tensor.square().sum() for tensor in want])
    assert not flag


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_extension_finds_the_same_norms_at_any_address_and_in_either_kernel(device, dtype):
    with kernels.use("extension"):
        for layout in ("contiguous", "unaligned"):
            grads, outs = awkward(device, dtype, 0, layout), awkward(device, torch.float32, 1, "contiguous")
            norms = kernels.unscale(grads, None, outs, scalar(3, device), scalar(0, device, torch.int32), norms=True)
            assert norms.tolist() == kernels.squared_norms(outs).tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("poison", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("at", [0, 5, 8191, 8192, 20010])
def test_unscale_flags_only_this_pass_and_keeps_the_value(device, dtype, poison, at):
    bad, good, out = (torch.ones(20011, dtype=dtype, device=device) for _ in range(3))
    bad[at] = poison
    flag = scalar(0, device, torch.int32)
    kernels.unscale([good], [bad], [out], scalar(2, device), flag)
    assert not flag
    kernels.unscale([good, bad, good[:0]], None, [good, out, out[:0]], scalar(2, device), flag)
    assert flag == 1
    assert (~out.isfinite()).nonzero().tolist() == [[at]]


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_conversions_are_torchs_for_every_half_value_and_every_tie(device, dtype):
    halves = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    widened = torch.empty_like(halves, dtype=torch.float32)
    kernels.copy([halves], [widened])
    torch.testing.assert_close(widened, halves.float(), rtol=0, atol=0, equal_nan=True)
    ties = (widened[:-1].double() / 2 + widened[1:].double() / 2).float()
    edges = torch.tensor([65519.9, 65520.0, 1e30, 3.4e38, 1e-30], device=device)
    values = torch.cat([widened, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), edges])
    narrowed = torch.empty_like(values, dtype=dtype)
    kernels.copy([values], [narrowed])
    torch.testing.assert_close(narrowed, values.to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_axpby_multiply_and_norms(make, device, dtype):
    xs, ys, outs = make(dtype), make(), make(dtype)
    kernels.axpby(xs, ys, outs, 0.5, -2)
    assert_near(outs, [x / 2 - 2 * y for x, y in zip(wide(xs), wide(ys), strict=True)])
    want = [x * 0.375 for x in wide(xs)]
    kernels.multiply(xs, scalar(0.375, device))
    assert_near(xs, want)
    assert_near(kernels.squared_norms(xs), [x.square().sum() for x in wide(xs)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("nesterov", "late", "count"), [(False, False, 1), (False, True, 2), (True, False, 2)])
def test_sgd(make, device, dtype, nesterov, late, count):
    grads, weights, buffers, copies = make(dtype), make(), make(), make(dtype)
    want_w, want_b = [], []
    for g, w, b in zip(wide(grads), wide(weights), wide(buffers), strict=True):
        g = g / 2 + (0 if late else 0.01 * w)
        b = g if count == 1 else 0.9 * b + 0.75 * g
        want_b.append(b)
        want_w.append(w - 0.1 * ((g + 0.9 * b if nesterov else b) + (0.01 * w if late else 0)))
    steps, settings = [scalar(count, device)] * len(grads), SgdSettings(0.1, 0.9, 0.25, 0.01, nesterov, late)
    kernels.sgd(grads, weights, buffers, copies, steps, settings, factor=scalar(0.5, device))
    assert_near(weights + buffers, want_w + want_b)
    assert all(torch.equal(copy, weight.to(dtype)) for copy, weight in zip(copies, weights, strict=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("trust", "decoupled", "t"), [(False, True, 1), (False, False, 1000), (True, True, 3)])
@pytest.mark.parametrize("settings_on_device", [False, True])
def test_adam_and_lamb(make, device, backend, dtype, trust, decoupled, t, settings_on_device):
    # torch's fused Adam, which the plain path calls, rounds its betas to float32 on a GPU.
    beta2 = torch.tensor(0.999).item() if (backend, device) == ("plain", "cuda") else 0.999
    grads, weights, means, copies = make(dtype), make(), make(), make(dtype)
    variances = [v.abs_().add_(0.1) for v in make()]
    want = [[], [], []]
    for g, w, m, v in zip(*map(wide, (grads, weights, means, variances)), strict=True):
        g = g / 2 + (0 if decoupled else 0.01 * w)
        m, v = 0.9 * m + 0.1 * g, beta2 * v + (1 - beta2) * g * g
        u = m / (1 - 0.9**t) / ((v / (1 - beta2**t)).sqrt() + 1e-8) + (0.01 * w if decoupled else 0)
        ratio = w.norm() / u.norm() if trust and w.numel() else 1
        for column, value in zip(want, (w - 0.1 * ratio * u, m, v), strict=True):
            column.append(value)
    settings = AdamSettings(0.1, 1 - 0.9, 1 - beta2, 1e-8, 0.01, decoupled)
    settings = torch.tensor([float(s) for s in settings], device=device) if settings_on_device else settings
    steps = [scalar(t, device)] * len(grads)
    kernels.lamb(grads, weights, means, variances, copies, steps, settings, trust, factor=scalar(0.5, device))
    assert_near(weights + means + variances, want[0] + want[1] + want[2])
    assert all(torch.equal(copy, weight.to(dtype)) for copy, weight in zip(copies, weights, strict=True))


def test_novograd_and_adagrad(make, device):
    grads, weights, means = make(), make(), make()
    norms = torch.arange(1.0, len(grads) + 1, device=device)
    want = [
        w - 0.1 * ((0.9 * m + 0.1 * g) / (1 - 0.9**2) / (n / math.sqrt(1 - 0.5**2) + 1e-8) + 0.01 * w)
        for g, w, m, n in zip(wide(grads), wide(weights), wide(means), norms.tolist(), strict=True)
    ]
    steps = [scalar(2, device)] * len(grads)
    kernels.novograd(grads, weights, means, None, steps, norms, AdamSettings(0.1, 1 - 0.9, 0.5, 1e-8, 0.01, True))
    assert_near(weights, want)

    totals = [total.abs_() for total in make()]
    rows = zip(wide(grads), wide(weights), wide(totals), strict=True)
    want = [w - 0.1 * (g / ((s + g * g).sqrt() + 1e-6) + 0.01 * w) for g, w, s in rows]
    kernels.adagrad(grads, weights, totals, None, AdagradSettings(0.1, 1e-6, 0.01, True))
    assert_near(weights, want)


def test_a_skip_changes_nothing(make, device):
    grads = [grad.fill_(math.nan) for grad in make()]
    weights, means, variances, copies, steps = make(), make(), make(), make(torch.half), [scalar(3, device)]
    before = wide(weights + means + variances + copies + steps)
    skip, adam, each = scalar(1, device, torch.int32), AdamSettings(1, 0.1, 0.1, 0, 0.1, True), steps * len(grads)
    kernels.count(steps, skip)
    kernels.sgd(grads, weights, means, copies, None, SgdSettings(1, 0.9, 0, 0.1, False, False), skip)
    kernels.adam(grads, weights, means, variances, copies, each, adam, skip)
    kernels.lamb(grads, weights, means, variances, copies, each, adam, True, skip)
    kernels.novograd(grads, weights, means, copies, each, torch.ones(len(grads), device=device), adam, skip)
    kernels.adagrad(grads, weights, variances, copies, AdagradSettings(1, 0, 0, False), skip)
    assert all(map(torch.equal, wide(weights + means + variances + copies + steps), before))


@pytest.mark.parametrize("count", [0, 59, 60, 61, 96, 97, 508, 813, 1500])
def test_any_number_of_tensors(device, count):
    """Round the capacities of the short and the long launch table."""
    grads = [torch.full((i % 5,), float(i), device=device) for i in range(count)]
    outs = [torch.empty_like(grad) for grad in grads]
    norms = kernels.unscale(grads, None, outs, scalar(2, device), scalar(0, device, torch.int32), norms=True)
    assert norms.tolist() == [i % 5 * (i / 2) ** 2 for i in range(count)]
    means, variances = ([torch.zeros_like(grad) for grad in grads] for _ in range(2))
    steps = [scalar(1, device)] * count
    kernels.lamb(grads, outs, means, variances, None, steps, AdamSettings(0.5, 0.1, 0.1, 0, 0, True), True)
    assert_near(outs, [grad.double() / 4 for grad in grads])


def test_autograd_notices_a_multiplication(device):
    weight = torch.ones(3, device=device, requires_grad=True)
    for write in (
        lambda: kernels.multiply([weight], scalar(2, device)),
        lambda: kernels.axpby([weight], None, [weight], 2, 0),
    ):
        loss = (weight * weight).sum()
        write()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_backward_through_an_older_graph_survives_updates_and_copies(make, device):
    grads, means, variances = make(), make(), [variance.abs_() for variance in make()]
    weights, copies = ([tensor.requires_grad_() for tensor in make(dtype)] for dtype in DTYPES[:2])
    loss = sum((tensor * tensor).sum() for tensor in weights + copies)
    adam, steps = AdamSettings(0.1, 0.1, 0.1, 1e-8, 0.1, True), [scalar(1, device)] * len(grads)
    kernels.sgd(grads, weights, means, copies, None, SgdSettings(0.1, 0.9, 0, 0.1, False, False))
    kernels.adam(grads, weights, means, variances, copies, steps, adam)
    kernels.lamb(grads, weights, means, variances, copies, steps, adam, True)
    kernels.novograd(grads, weights, means, copies, steps, torch.ones(len(grads), device=device), adam)
    kernels.adagrad(grads, weights, variances, copies, AdagradSettings(0.1, 1e-6, 0, False))
    kernels.copy(weights, copies)
    loss.backward()
    assert_near([weight.grad for weight in weights], [2 * weight for weight in wide(weights)])


def test_threads_train_side_by_side(device):
    def train(value):
        kind = type("Kind", (torch.nn.Parameter,), {})  # more classes than the binding remembers
        grads, weights = [torch.full((n,), value, device=device) for n in range(1, 9)], []
        weights += [kind(torch.zeros_like(grad)) for grad in grads]
        outs, flag, found = [torch.empty_like(grad) for grad in grads], scalar(0, device, torch.int32), set()
        for _ in range(10):
            found.add(kernels.unscale(grads, None, outs, scalar(2, device), flag, norms=True).sum().item())
            kernels.sgd(outs, weights, None, None, None, SgdSettings(1, 0, 0, 0, False, False))
        return found, torch.cat(weights).unique().tolist()

    values = [2.0 * i for i in range(12)]
    with ThreadPoolExecutor(len(values)) as pool:
        assert list(pool.map(train, values)) == [({9 * value**2}, [-5 * value]) for value in values]


def test_float64_keeps_its_precision(device):
    exact = torch.full((3,), 1 + 2**-40, dtype=torch.float64, device=device)
    kernels.unscale([exact], None, [exact], scalar(2, device), scalar(0, device, torch.int32))
    assert exact.tolist() == [0.5 + 2**-41] * 3
