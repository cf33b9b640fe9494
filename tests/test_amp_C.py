import math

import pytest
import torch

from shim import amp_C
from shim.multi_tensor_apply import multi_tensor_applier as apply

pytestmark = pytest.mark.usefixtures("backend")


@pytest.fixture
def flag(device):
    return torch.zeros(1, dtype=torch.int32, device=device)


def tensors(device, seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator).to(device, dtype) for shape in [(3, 5), (), (0,), (70001,)]]


@pytest.mark.parametrize("source", [torch.float16, torch.float32])
@pytest.mark.parametrize("target", [torch.float16, torch.float32])
def test_scale(device, flag, source, target):
    xs, outs = tensors(device, 0, source), tensors(device, 1, target)
    apply(amp_C.multi_tensor_scale, flag, [xs, outs], 0.25)
    torch.testing.assert_close(outs, [(x.float() / 4).to(target) for x in xs], rtol=0, atol=0)
    assert flag.item() == 0


def test_scale_in_place_flags_and_never_clears(device, flag):
    xs = tensors(device, 0)
    xs[3][-1] = math.inf
    apply(amp_C.multi_tensor_scale, flag, [xs, xs], 2.0)
    assert flag.item() == 1
    apply(amp_C.multi_tensor_scale, flag, [xs[:1], xs[:1]], 2.0)
    assert flag.item() == 1
    torch.testing.assert_close(xs[0], tensors(device, 0)[0] * 4)


@pytest.mark.parametrize("checked", [0, 1, -1])
@pytest.mark.parametrize("spoiled", [0, 1, None])
def test_axpby(device, flag, checked, spoiled):
    xs, ys, outs = lists = [tensors(device, 0, torch.float16), tensors(device, 1), tensors(device, 2)]
    if spoiled is not None:
        lists[spoiled][0][1, 1] = math.nan
    apply(amp_C.multi_tensor_axpby, flag, lists, 2.0, -0.5, checked)
    torch.testing.assert_close(outs, [2 * x.float() - y / 2 for x, y in zip(xs, ys, strict=True)], equal_nan=True)
    assert flag.item() == (spoiled is not None and checked in (spoiled, -1))


@pytest.mark.parametrize("per_tensor", [True, False])
def test_norms(device, flag, per_tensor):
    xs = tensors(device, 0, torch.float16)
    each = torch.stack([x.double().norm() for x in xs]).float()
    want = each.norm().view(1), each if per_tensor else each[:0]
    torch.testing.assert_close(apply(amp_C.multi_tensor_l2norm, flag, [xs], per_tensor), want, rtol=1e-5, atol=0)
    unscaled = apply(amp_C.multi_tensor_unscale_l2norm, flag, [xs], torch.tensor([0.125], device=device), per_tensor)
    torch.testing.assert_close(unscaled, [norm / 8 for norm in want], rtol=1e-5, atol=0)
    assert flag.item() == 0
    xs[1].fill_(math.inf)
    assert apply(amp_C.multi_tensor_l2norm, flag, [xs], per_tensor)[0].item() == math.inf
    assert flag.item() == 1


@pytest.mark.parametrize(("mode", "reference"), [(0, torch.optim.Adam), (1, torch.optim.AdamW)])
def test_adam(device, flag, mode, reference):
    weights, want = tensors(device, 0), tensors(device, 0, torch.float64)
    means, variances = ([torch.zeros_like(weight) for weight in weights] for _ in range(2))
    optimizer = reference(want, lr=0.1, betas=(0.8, 0.9), eps=0.1, weight_decay=0.2)
    for step in 1, 2, 3:
        grads = tensors(device, step)
        for weight, grad in zip(want, grads, strict=True):
            weight.grad = grad.double()
        optimizer.step()
        apply(amp_C.multi_tensor_adam, flag, [grads, weights, means, variances], 0.1, 0.8, 0.9, 0.1, step, mode, 1, 0.2)
    torch.testing.assert_close(weights, [weight.float() for weight in want])


def test_adam_without_bias_correction(device, flag):
    grad, weight, mean, variance = (torch.full((1,), value, device=device) for value in (2.0, 1.0, 0.0, 0.0))
    apply(amp_C.multi_tensor_adam, flag, [[grad], [weight], [mean], [variance]], 0.5, 0.75, 0.75, 0.0, 1, 1, 0, 0.0)
    assert [weight.item(), mean.item(), variance.item()] == pytest.approx([0.75, 0.5, 1.0])


def test_squares_that_overflow_set_the_flag_unless_unscaling_saves_them(device, flag):
    huge = [[torch.full((4,), 1e20, device=device)]]
    total, _ = apply(amp_C.multi_tensor_unscale_l2norm, flag, huge, torch.tensor([1e-10], device=device))
    assert (total.item(), flag.item()) == (pytest.approx(2e10), 0)
    total, _ = apply(amp_C.multi_tensor_l2norm, flag, huge)
    assert (total.item(), flag.item()) == (float("inf"), 1)


@pytest.mark.parametrize("with_master", [False, True])
def test_capturable_adam_unscales_and_obeys_the_flag(device, flag, with_master):
    grad, weight, mean, variance, master = (
        torch.full((1,), value, device=device) for value in (8.0, 1.0, 0.0, 0.0, 1.0)
    )
    lists = [[grad], [weight], [mean], [variance], [master]][: 4 + with_master]
    operation = amp_C.multi_tensor_adam_capturable_master if with_master else amp_C.multi_tensor_adam_capturable
    lr, step, inv_scale = (torch.tensor([value], device=device) for value in (0.25, 1, 0.5))
    seen = []
    for skip in 1, 0:
        grad.fill_(8)
        apply(operation, flag.fill_(skip), lists, lr, 0.75, 0.75, 0.0, step, 1, 1, 0.0, inv_scale)
        seen += [weight.item(), mean.item()]
    assert seen == pytest.approx([1, 0, 0.75, 1])
    assert (grad.item(), master.item()) == (4, pytest.approx(0.75 if with_master else 1))


def test_lamb_clips_by_the_given_norm_and_scales_to_the_weights(device, flag):
    grad, weight, mean, variance = (torch.full((4,), value, device=device) for value in (8.0, 2.0, 0.0, 0.0))
    lists, norm = [[grad], [weight], [mean], [variance]], torch.tensor([16.0], device=device)
    apply(amp_C.multi_tensor_lamb, flag, lists, 0.25, 0.5, 0.5, 0.0, 1, 1, 0.1, 1, 1, norm, 2.0)
    assert [weight[0].item(), mean[0].item()] == pytest.approx([1.5, 0.5])


@pytest.mark.parametrize(
    ("start", "overflows", "scales"),
    [
        (8.0, "11110100", [8, 4, 2, 1, 1, 1, 1, 2]),
        (8.0, "01010000", [8, 8, 8, 8, 8, 16, 16, 32]),
        (2.0**-125, "111", [2.0**-125, 2.0**-126, 0]),
        (2.0**127, "00", [2.0**127] * 2),
    ],
)
def test_hysteresis_backs_off_from_the_second_overflow_in_a_row(device, start, overflows, scales):
    scale, seen = torch.tensor(start, device=device), []
    growth, left = torch.tensor(0, device=device).int(), torch.tensor([2], device=device).int()
    for overflow in overflows:
        found_inf = torch.tensor([float(overflow)], device=device)
        seen.append(amp_C.update_scale_hysteresis(scale, growth, left, found_inf, 2.0, 0.5, 2, 2).item())
    assert seen == scales


@pytest.mark.parametrize("name", ["lamb_stage1_cuda", "lamb_stage2_cuda"])
def test_lamb_points_to_the_optimizer(name):
    with pytest.raises(NotImplementedError, match=f"multi_tensor_{name} .*FusedLAMB"):
        getattr(amp_C, f"multi_tensor_{name}")(65536, None, [])


def test_bad_arguments_change_nothing(device, flag):
    x = [torch.ones(2, device=device)]
    for message, operation, arguments in [
        ("int32", amp_C.multi_tensor_scale, (flag.float(), [x, x], 2.0)),
        (r"\[source, target\]", amp_C.multi_tensor_scale, (flag, [x], 2.0)),
        (r"\[source, target\]", amp_C.multi_tensor_scale, (flag, x + x, 2.0)),
        ("one length", amp_C.multi_tensor_scale, (flag, [x + x, x], 2.0)),
        ("not 2", amp_C.multi_tensor_axpby, (flag, [x, x, x], 1.0, 1.0, 2)),
        ("counts from 1", amp_C.multi_tensor_adam, (flag, [x] * 4, 0.1, 0.9, 0.9, 1e-8, 0, 1, 1, 0.0)),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            apply(operation, *arguments)
    assert x[0].tolist() == [1, 1]
