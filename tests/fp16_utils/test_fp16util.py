import pytest
import torch
from torch import nn

from shim import fp16_utils

HALF, FLOAT = torch.float16, torch.float32


def network(device):
    torch.manual_seed(0)
    layers = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2)
    return nn.Sequential(*layers).to(device)


@pytest.mark.parametrize("convert", [fp16_utils.network_to_half, fp16_utils.FP16Model])
def test_half_networks_keep_float32_batch_norms(device, convert):
    model, x = network(device), torch.randn(8, 3, device=device)
    want = model(x)
    output = convert(model)(x)
    assert output.dtype == HALF
    torch.testing.assert_close(output.float(), want, rtol=5e-3, atol=5e-3)
    assert [t.dtype for t in (model[0].weight, model[1].weight, model[2].running_var)] == [HALF, FLOAT, FLOAT]


@pytest.mark.parametrize("convert", [fp16_utils.network_to_half, fp16_utils.FP16Model])
def test_token_ids_stay_integers(convert):
    embedding = nn.Embedding(3000, 1)
    assert convert(embedding)(torch.tensor([2049])).item() == embedding.weight[2049].item()


@pytest.mark.parametrize("convert", [fp16_utils.network_to_half, fp16_utils.FP16Model])
def test_uint8_images_are_cast(convert):
    output = convert(nn.Identity())(torch.tensor([255], dtype=torch.uint8))
    assert (output.dtype, output.item()) == (HALF, 255)


def test_batch_norms_return_to_float32(device):
    model = fp16_utils.BN_convert_float(network(device).half())
    assert [t.dtype for t in (model[0].weight, model[1].weight, model[2].running_var)] == [HALF, FLOAT, FLOAT]


def test_convert_module_takes_gradients_and_leaves_children_and_integers():
    layer = nn.BatchNorm1d(2)
    layer.child = nn.Linear(1, 1)
    layer.weight.grad = torch.ones(2)
    fp16_utils.convert_module(layer, HALF)
    tensors = layer.weight, layer.weight.grad, layer.running_mean, layer.num_batches_tracked, layer.child.weight
    assert [t.dtype for t in tensors] == [HALF, HALF, HALF, torch.int64, FLOAT]


def test_a_converted_rnn_runs(device):
    rnn = fp16_utils.convert_network(nn.GRU(2, 3).to(device), HALF)
    assert rnn(torch.ones(4, 1, 2, device=device, dtype=HALF))[0].dtype == HALF


@pytest.mark.parametrize("flat", [False, True])
def test_masters_collect_updates_too_small_for_float16(device, backend, flat):
    model = nn.ParameterList([torch.ones(2, 2, dtype=HALF), torch.ones(1), torch.ones(3), torch.ones(1)]).to(device)
    model[3].requires_grad_(False)
    weights, masters = fp16_utils.prep_param_lists(model, flat_master=flat)
    assert (len(weights), len(masters)) == (3, 1 if flat else 3)
    optimizer = torch.optim.SGD(masters, lr=2**-14)
    for _ in range(16):
        model.zero_grad()
        (model[0].sum() + 2 * model[1].sum()).backward()
        fp16_utils.model_grads_to_master_grads(weights, masters, flat_master=flat)
        optimizer.step()
        fp16_utils.master_params_to_model_params(weights, masters, flat_master=flat)
    assert [weight.unique().tolist() for weight in weights] == [[1 - 2**-10], [1 - 2**-9], [1]]


def test_mismatched_lists_are_refused():
    weights, masters = fp16_utils.prep_param_lists(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="2 masters don't match with flat_master=True"):
        fp16_utils.master_params_to_model_params(weights, masters, flat_master=True)


def test_to_python_float():
    assert [fp16_utils.to_python_float(value) for value in (torch.tensor([1.5]), [2.5])] == [1.5, 2.5]
