import inspect

import pytest
import torch
from torch import nn

import shim as amp
from shim.normalization import FusedLayerNorm, FusedRMSNorm, MixedFusedLayerNorm, MixedFusedRMSNorm
from shim.normalization import fused_layer_norm as functions
from shim.torch_private import versions

TWINS = [
    (FusedLayerNorm, nn.LayerNorm),
    (MixedFusedLayerNorm, nn.LayerNorm),
    (FusedRMSNorm, nn.RMSNorm),
    (MixedFusedRMSNorm, nn.RMSNorm),
]
HALF, FLOAT = torch.float16, torch.float32


@pytest.mark.parametrize(("ours", "theirs"), TWINS)
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(("input_dtype", "weight_dtype"), [(FLOAT, FLOAT), (HALF, HALF), (HALF, FLOAT), (FLOAT, HALF)])
def test_layers_match_torch(device, ours, theirs, affine, input_dtype, weight_dtype):
    torch.manual_seed(0)
    layer = ours((2, 4), eps=0.1, elementwise_affine=affine, memory_efficient=True).to(device, weight_dtype)
    reference = theirs((2, 4), eps=0.1, elementwise_affine=affine).to(device, torch.float64)
    torch.testing.assert_close(layer.state_dict(), reference.state_dict(), check_dtype=False)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    reference.load_state_dict(layer.state_dict())
    x, direction = torch.randn(2, 3, 2, 4, device=device).to(input_dtype)

    def results(module, x):
        output = module(x.requires_grad_())
        return output, *torch.autograd.grad((output * direction).sum(), [x, *module.parameters()])

    found, want = results(layer, x.clone()), results(reference, x.double())
    assert found[0].dtype == (weight_dtype if affine else input_dtype)
    limit = 4e-3 if HALF in (input_dtype, weight_dtype) else 1e-5
    torch.testing.assert_close(found, want, rtol=limit, atol=limit, check_dtype=False)


def test_functions_default_to_a_smaller_eps(device):
    x = torch.tensor([[0.0, 2e-3]], device=device)
    weight, bias = torch.tensor([[2.0, 3.0], [1.0, -1.0]], device=device)
    layer, rms = (x - 1e-3) / 2e-6**0.5, x / 3e-6**0.5
    torch.testing.assert_close(functions.fused_layer_norm(x, (2,)), layer)
    torch.testing.assert_close(functions.fused_layer_norm_affine(x, weight, bias, (2,)), layer * weight + bias)
    torch.testing.assert_close(functions.fused_rms_norm(x, (2,)), rms)
    torch.testing.assert_close(functions.fused_rms_norm_affine(x, weight, (2,)), rms * weight)
    applied = functions.FusedLayerNormAffineFunction.apply(x, weight, bias, torch.Size([2]), 1e-6, False)
    torch.testing.assert_close(applied, layer * weight + bias)


@pytest.mark.parametrize("kind", [FusedLayerNorm, FusedRMSNorm])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_between_half_layers(device, kind, level):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), kind(8), nn.Linear(8, 2)).to(device)
    x = 1000 * torch.randn(3, 4, device=device)  # whose squares are beyond float16
    want = model(x)
    amp.initialize(model, opt_level=level, verbosity=0)
    torch.testing.assert_close(model(x).float(), want, rtol=4e-3, atol=4e-3)


@pytest.mark.filterwarnings("ignore:.*torch.jit.* is deprecated")
@pytest.mark.parametrize(("ours", "theirs"), TWINS)
@pytest.mark.parametrize("affine", [True, False])
def test_layers_can_be_scripted(ours, theirs, affine):
    x = torch.randn(3, 2, 4)
    scripted = torch.jit.script(ours((2, 4), eps=0.1, elementwise_affine=affine))
    torch.testing.assert_close(scripted(x), theirs((2, 4), eps=0.1, elementwise_affine=affine)(x))


def test_a_weight_counts_without_a_bias():
    x, weight = torch.randn(3, 4), torch.full((4,), 10.0)
    expected = nn.functional.layer_norm(x, (4,), weight, eps=1e-6)
    torch.testing.assert_close(functions.fused_layer_norm_affine(x, weight, None, 4), expected)


@pytest.mark.parametrize(("ours", "theirs"), TWINS)
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("dtype", [HALF, torch.bfloat16])
def test_inside_autocast_a_norm_takes_and_gives_its_dtype(device, ours, theirs, affine, dtype):
    x, layer = torch.randn(3, 8, device=device), ours(8, elementwise_affine=affine).to(device)
    squares_in_half = theirs is nn.RMSNorm and versions.rms_norm is not nn.functional.rms_norm
    inner = torch.float32 if squares_in_half else dtype
    want = theirs(8, eps=1e-5, elementwise_affine=affine).to(device, inner)(x.to(dtype).to(inner)).to(dtype)
    with torch.autocast(device, dtype):
        torch.testing.assert_close(layer(x), want, rtol=0, atol=0)


def test_o1_leaves_a_norm_in_float32(device):
    layer, x = FusedLayerNorm(8).to(device), torch.randn(3, 8, device=device)
    want = layer(x)
    torch.testing.assert_close(amp.initialize(layer, opt_level="O1", verbosity=0)(x), want)


@pytest.mark.parametrize("kind", [MixedFusedLayerNorm, MixedFusedRMSNorm])
def test_mixed_norms_ignore_megatrons_keywords(kind):
    assert kind(4, 0.5, sequence_parallel_enabled=True, no_persist_layer_norm=False).eps == 0.5


@pytest.mark.parametrize(
    ("function", "reference", "parameters"),
    [
        (functions.FusedLayerNormAffineFunction, nn.functional.layer_norm, 2),
        (functions.FusedRMSNormAffineFunction, nn.functional.rms_norm, 1),
    ],
)
def test_megatron_can_inspect_and_apply_the_functions(function, reference, parameters):
    assert inspect.getfullargspec(function.forward).args[-3:] == ["normalized_shape", "eps", "memory_efficient"]
    x, affine = torch.randn(3, 4), torch.randn(parameters, 4)
    want = reference(x, (4,), *affine, eps=0.1)
    torch.testing.assert_close(function.apply(x, *affine, torch.Size([4]), 0.1, True), want)
    torch.testing.assert_close(function.forward(None, x, *affine, torch.Size([4]), 0.1), want)


@pytest.mark.parametrize(("ours", "theirs"), TWINS)
def test_layers_compile_into_one_graph(ours, theirs):
    x = torch.randn(3, 2, 4)
    compiled = torch.compile(ours((2, 4), eps=0.1), fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), theirs((2, 4), eps=0.1)(x))


@pytest.mark.parametrize("affine", [True, False])
def test_an_rms_norm_reaches_the_onnx_exporter_as_plain_operations(device, affine, monkeypatch):
    norm, x = FusedRMSNorm((2, 4), 0.1, affine).to(device).half(), torch.randn(3, 2, 4, device=device).half() * 300
    wanted = norm(x)
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    monkeypatch.setattr("shim.torch_private.versions.rms_norm", None)
    torch.testing.assert_close(norm(x), wanted)
