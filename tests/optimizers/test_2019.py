"""FusedAdam and FP16_Optimizer as scripts of BERT's time use them."""

import copy
import math

import pytest
import torch

from shim.contrib import optimizers as contrib
from shim.optimizers import FP16_Optimizer, FusedAdam
from tests.optimizers.early import adam_of_2019


def tensors(seed, device, dtype=torch.float32):
    """Values that float16 holds exactly, also when scaled."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (torch.randint(-64, 64, shape, generator=generator) / 32).to(device, dtype) for shape in [(2, 3), (4,), (5,)]
    ]


def flat(weights):
    return torch.cat([weight.detach().flatten() for weight in weights])


def bert_optimizer(device, kind=FusedAdam, **options):
    weights = [weight.requires_grad_() for weight in tensors(0, device, torch.float16)]
    groups = [{"params": weights[:2], "weight_decay": 0.1}, {"params": weights[2:]}]
    inner = kind(groups, lr=0.01, eps=0.01, bias_correction=False, max_grad_norm=1.0)
    return weights, FP16_Optimizer(inner, verbose=False, **options)


def train(weights, optimizer, seeds):
    """A seed of None overflows."""
    for seed in seeds:
        grads = tensors(seed or 0, weights[0].device)
        loss = sum((weight.float() * grad).sum() for weight, grad in zip(weights, grads, strict=True))
        optimizer.backward(loss * (math.inf if seed is None else 1))
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("inside", [True, False])
@pytest.mark.parametrize("max_norm", [0, 1.0, 100.0])
def test_its_keywords_select_the_old_rule(device, backend, inside, max_norm):
    weights, steps = tensors(0, device), [tensors(seed, device) for seed in (1, 2, 3)]
    want = adam_of_2019(weights, steps, 0.1, 0.01, 0.2, max_norm, inside=inside)
    optimizer = FusedAdam(weights, 0.1, eps=0.01, weight_decay=0.2, max_grad_norm=max_norm, eps_inside_sqrt=inside)
    for grads in steps:
        for weight, grad in zip(weights, grads, strict=True):
            weight.grad = grad
        optimizer.step()
    torch.testing.assert_close(flat(weights), want)


def test_step_takes_scaled_gradients_and_writes_half_weights(device):
    weights, halves, grads = tensors(0, device), tensors(0, device, torch.float16), tensors(1, device)
    want = adam_of_2019(weights, [grads], 0.1, 0.01, 0.2, 1.0, inside=True)
    optimizer = contrib.FusedAdam(weights, 0.1, True, (0.9, 0.999), 0.01, True, 0.2, 1.0)
    optimizer.step(grads=[(grad * 8).half() for grad in grads], output_params=iter(halves), scale=8.0)
    torch.testing.assert_close(flat(weights), want)
    assert torch.equal(flat(halves), flat(weights).half())
    with pytest.raises(ValueError, match=r"grads has lists of \[2\] tensors, but the parameter groups have \[3\]"):
        optimizer.step(grads=grads[:2])


@pytest.mark.parametrize("kind", [FusedAdam, contrib.FusedAdam])
@pytest.mark.parametrize("dynamic", [True, False])
def test_each_group_is_clipped_apart_and_overflows_leave_no_trace(device, kind, dynamic):
    options = dict(dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 256}) if dynamic else {}
    weights, optimizer = bert_optimizer(device, kind, static_loss_scale=32, **options)
    train(weights, optimizer, [None, 1, 2, None, 3])
    start, steps = tensors(0, device), [tensors(seed, device) for seed in (1, 2, 3)]
    for part, decay, masters in zip((slice(2), slice(2, 3)), (0.1, 0), optimizer.fp32_groups_flat, strict=True):
        want = adam_of_2019(start[part], [grads[part] for grads in steps], 0.01, 0.01, decay, 1.0, corrected=False)
        torch.testing.assert_close(masters, want)
        assert torch.equal(flat(weights[part]), masters.half())
    assert optimizer.cur_scale == (64 if dynamic else 32)


def test_a_dynamic_scale_stops_at_1_and_doubles_after_the_window():
    weights, optimizer = bert_optimizer("cpu", dynamic_loss_scale=True)
    assert (optimizer.cur_scale, optimizer.scale_window) == (2**16, 1000)
    optimizer.scale_window, scales = 2, []
    for seeds in ([None] * 20, [1], [1], [1, 1]):
        train(weights, optimizer, seeds)
        scales.append(optimizer.cur_scale)
    assert scales == [1, 1, 2, 4]


def test_a_parameter_without_a_gradient_stays():
    weights, optimizer = bert_optimizer("cpu")
    optimizer.backward(weights[0].sum())
    optimizer.step()
    assert [torch.equal(*pair) for pair in zip(weights, tensors(0, "cpu"), strict=True)] == [False, True, True]


def as_apex_saved_it(saved):
    """One flat parameter for each group."""
    inner = saved["optimizer_state_dict"]
    states = [[inner["state"][key] for key in group["params"]] for group in inner["param_groups"]]
    state = {
        100 + index: {"step": group[0]["step"], **{k: flat([s[k] for s in group]) for k in ("exp_avg", "exp_avg_sq")}}
        for index, group in enumerate(states)
    }
    groups = [{**group, "params": [100 + index]} for index, group in enumerate(inner["param_groups"])]
    return {**saved, "optimizer_state_dict": {"state": state, "param_groups": groups}}


def as_contrib_saved_it(saved):
    first, second = saved.pop("fp32_groups_flat")
    return {**saved, "fp32_groups": [[first[:6].view(2, 3), first[6:]], [second]]}


@pytest.mark.parametrize("layout", [dict, as_apex_saved_it, as_contrib_saved_it])
def test_resume_is_exact(device, layout):
    weights, optimizer = bert_optimizer(device, dynamic_loss_scale=True, dynamic_loss_args={"init_scale": 256})
    train(weights, optimizer, [1, None, 2])
    other_weights, other = bert_optimizer(device)
    other.load_state_dict(layout(copy.deepcopy(optimizer.state_dict())))
    for pair in (weights, optimizer), (other_weights, other):
        train(*pair, [3, None, 4])
    torch.testing.assert_close(other.state_dict(), optimizer.state_dict(), rtol=0, atol=0)
    assert torch.equal(flat(other_weights), flat(weights))


def test_refusals_name_the_cause():
    weights, optimizer = bert_optimizer("cpu")
    with pytest.raises(ValueError, match=r"not SGD.*fp16_utils"):
        FP16_Optimizer(torch.optim.SGD(weights, 0.1))
    with pytest.raises(ValueError, match=r"adam_w_mode=False.*2019"):
        FP16_Optimizer(FusedAdam(weights, adam_w_mode=False))
    with pytest.raises(ValueError, match=r"unknown keys \['window'\]"):
        FP16_Optimizer(FusedAdam(weights), dynamic_loss_args={"window": 5})
    with pytest.raises(ValueError, match=r"lacks .*'cur_scale'"):
        optimizer.load_state_dict(optimizer.optimizer.state_dict())
    with pytest.raises(ValueError, match=r"have \[15\] weights, but this optimizer's have \[10, 5\]"):
        optimizer.load_state_dict(FP16_Optimizer(FusedAdam(weights)).state_dict())
