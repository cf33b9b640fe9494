import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shim.contrib.clip_grad import clip_grad_norm_
from shim.contrib.group_norm import GroupNorm
from shim.contrib.layer_norm import FastLayerNorm
from shim.contrib.layer_norm.layer_norm import FastLayerNormFN
from shim.contrib.xentropy import SoftmaxCrossEntropyLoss

HALF, FLOAT = torch.float16, torch.float32


@pytest.mark.parametrize("dtype", [HALF, FLOAT])
@pytest.mark.parametrize(("norm_type", "norm"), [(2, 75000), ("inf", 60000)])
def test_clipping_takes_a_norm_beyond_float16(device, dtype, norm_type, norm):
    weights = [torch.zeros(1, dtype=dtype, device=device) for _ in range(3)]
    weights[0].grad, weights[1].grad = torch.tensor([[45000.0], [60000.0]], device=device).to(dtype)
    assert clip_grad_norm_(iter(weights), norm / 15, norm_type).item() == pytest.approx(norm, rel=1e-3)
    assert [weight.grad.item() for weight in weights[:2]] == pytest.approx([3000, 4000], rel=2e-3)


@pytest.mark.parametrize("dtype", [HALF, FLOAT])
def test_clipping_can_refuse_an_overflow(dtype):
    weight = torch.zeros(2, dtype=dtype)
    weight.grad = torch.tensor([1, float("inf")], dtype=dtype)
    with pytest.raises(RuntimeError, match="non-finite"):
        clip_grad_norm_(weight, 1.0, error_if_nonfinite=True)
    assert weight.grad[0] == 1


def test_cross_entropy_smooths_and_by_default_ignores_class_0(device):
    logits, labels = torch.randn(3, 5, device=device).half().requires_grad_(), torch.tensor([4, 0, 2], device=device)
    log_probabilities = logits.float().log_softmax(1)
    want = -0.9 * log_probabilities[range(3), labels] - 0.1 * log_probabilities.mean(1)
    torch.testing.assert_close(SoftmaxCrossEntropyLoss.apply(logits, labels, 0.1, -100, True), want)
    losses = SoftmaxCrossEntropyLoss.apply(logits, labels, 0.1)
    torch.testing.assert_close(losses, want * (labels != 0))
    assert torch.autograd.grad(losses.sum(), logits)[0].any(1).tolist() == [True, False, True]


@pytest.mark.parametrize("act", [None, "Swish"])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("dtype", [HALF, FLOAT])
def test_group_norm_activates_and_keeps_the_inputs_dtype(device, act, affine, dtype):
    layer, x = GroupNorm(2, 4, affine=affine, device=device, act=act), torch.randn(2, 4, 3, 3, device=device).to(dtype)
    for parameter in layer.parameters():
        nn.init.uniform_(parameter)
    want = F.group_norm(x.float(), 2, layer.weight, layer.bias)
    torch.testing.assert_close(layer(x), (F.silu(want) if act else want).to(dtype), rtol=2e-3, atol=2e-3)


def test_group_norm_refuses_another_activation():
    with pytest.raises(ValueError, match=r"act='relu'.*silu"):
        GroupNorm(2, 4, act="relu")


def test_fast_layer_norm_takes_any_size(device):
    layer, x = FastLayerNorm(5, 0.1).to(device), torch.randn(2, 3, 5, device=device)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    want = F.layer_norm(x, (5,), layer.weight, layer.bias, 0.1)
    torch.testing.assert_close(layer(x), want)
    torch.testing.assert_close(FastLayerNormFN.forward(None, x, layer.weight, layer.bias, layer.epsilon), want)
