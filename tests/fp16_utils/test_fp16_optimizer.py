import io
import math

import pytest
import torch
from torch import nn

from shim.fp16_utils import FP16_Optimizer

pytestmark = pytest.mark.usefixtures("backend")
DYNAMIC = {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 64.0, "scale_window": 3}}


def build(device, dtype=torch.float16):
    """A weight of `dtype` and one of float32."""
    return nn.ParameterList([torch.tensor([1.0, -2.0], dtype=dtype), torch.tensor([0.5])]).to(device)


def loss_of(model, x):
    return x * (model[0].float().sum() + 2 * model[1].sum())


def masters(optimizer):
    return [p.detach().clone() for group in optimizer.param_groups for p in group["params"]]


@pytest.mark.parametrize("options", [{"static_loss_scale": 128.0}, DYNAMIC], ids=["static", "dynamic"])
@pytest.mark.parametrize("update_each_pass", [True, False])
@pytest.mark.parametrize("zero", ["in_place", "none", "model"])
def test_accumulation_and_clipping_match_float32(device, options, update_each_pass, zero):
    model, reference = build(device), build(device, torch.float32)
    optimizer = FP16_Optimizer(torch.optim.Adam(model.parameters(), lr=1e-3), **options)
    plain = torch.optim.Adam(reference.parameters(), lr=1e-3)
    for step in range(4):  # the dynamic scale grows between the passes of a step
        model.zero_grad() if zero == "model" else optimizer.zero_grad(zero == "none")
        plain.zero_grad()
        for x in 0.25, step - 1.0:
            optimizer.backward(loss_of(model, x), update_master_grads=update_each_pass)
            loss_of(reference, x).backward()
        if not update_each_pass:
            optimizer.update_master_grads()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 2.0)
        torch.testing.assert_close(optimizer.clip_master_grads(2.0), norm)
        torch.testing.assert_close(optimizer.inspect_master_grad_data(), [[p.grad for p in reference]])
        optimizer.step()
        plain.step()
    torch.testing.assert_close(masters(optimizer), masters(plain))
    assert torch.equal(model[0], masters(optimizer)[0].half())


def iterate(model, optimizer, x):
    optimizer.zero_grad()
    optimizer.backward(loss_of(model, x))
    optimizer.step()


def test_an_overflow_skips_and_the_scale_recovers(device, capsys):
    model = build(device)
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=0.125), **DYNAMIC)
    seen = []
    for x in 1.0, 2000.0, 1.0, 1.0, 1.0:
        iterate(model, optimizer, x)
        assert (optimizer.clip_master_grads(1.0) == -1) == optimizer.overflow == (x > 1)
        seen.append((optimizer.loss_scale, model[1].item()))
    assert seen == [(64, 0.25), (32, 0.25), (32, 0), (32, -0.25), (64, -0.5)]
    assert capsys.readouterr().out == "Gradient overflow.  Skipping step, reducing loss scale to 32.0\n"


def test_resume_is_exact(device):
    def start():
        model = build(device)
        return model, FP16_Optimizer(torch.optim.Adam(model.parameters(), lr=1e-4), verbose=False, **DYNAMIC)

    first, second, file = start(), start(), io.BytesIO()
    for x in 1.0, math.inf, 0.001:
        iterate(*first, x)
    torch.save([owner.state_dict() for owner in first], file)
    for owner, state in zip(second, torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True):
        owner.load_state_dict(state)
    for run in first, second:
        for x in 0.5, -1.0:
            iterate(*run, x)
    torch.testing.assert_close(masters(second[1]), masters(first[1]), rtol=0, atol=0)
    assert second[1].loss_scale == first[1].loss_scale == 64


def test_earlier_state_and_later_groups_get_masters(device):
    model, extra = build(device), build(device)
    inner = torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)
    loss_of(model, 1.0).backward()
    inner.step()
    optimizer = FP16_Optimizer(inner, static_loss_scale=8.0)
    optimizer.add_param_group({"params": list(extra)})
    optimizer.zero_grad()
    optimizer.backward(loss_of(model, 1.0) + loss_of(extra, 1.0))
    optimizer.step()
    assert (model[0][0].item(), extra[0][0].item()) == (1 - 0.125 * 2.5, 1 - 0.125)
    assert {state["momentum_buffer"].dtype for state in optimizer.state.values()} == {torch.float32}


@pytest.mark.parametrize("factor", [1.0, math.nan])
def test_a_closure_is_retried_until_it_is_finite(device, factor):
    model = build(device)
    optimizer = FP16_Optimizer(torch.optim.LBFGS(model.parameters()), dynamic_loss_scale=True)

    def closure():
        optimizer.zero_grad()
        loss = factor * sum((weight.float() - 3).square().sum() for weight in model)
        optimizer.backward(loss)
        return loss.detach()

    if math.isnan(factor):
        with pytest.raises(FloatingPointError, match="lowest loss scale"):
            optimizer.step(closure)
        assert model[0].tolist() == [1, -2]
    else:
        optimizer.step(closure)
        assert optimizer.loss_scale == 4096
        assert model[0].tolist() == pytest.approx([3, 3], abs=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"static_loss_scale": 0}, "not 0"), ({"dynamic_loss_args": {"window": 1}}, "'window'.*'scale_window'")],
)
def test_bad_options_leave_the_optimizer_alone(options, message):
    model = build("cpu")
    inner = torch.optim.SGD(model.parameters(), lr=0.1)
    with pytest.raises(ValueError, match=message):
        FP16_Optimizer(inner, **options)
    assert inner.param_groups[0]["params"][0] is model[0]


def test_foreign_states_are_refused():
    optimizer = FP16_Optimizer(torch.optim.SGD(build("cpu").parameters(), lr=0.1))
    with pytest.raises(ValueError, match="lacks"):
        optimizer.load_state_dict(optimizer.optimizer.state_dict())
    with pytest.raises(ValueError, match="shapes"):
        optimizer.load_state_dict({**optimizer.state_dict(), "fp32_from_fp16": [[torch.zeros(1)]]})


def test_a_frozen_weight_is_the_scripts_to_edit_until_it_is_unfrozen(device):
    model = build(device)
    model[0].requires_grad_(False)
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=0.5))
    for trainable, expected in (False, 3.0), (True, 2.5):
        model[0].data.fill_(3.0)
        model[0].requires_grad_(trainable)
        optimizer.zero_grad()
        optimizer.backward(loss_of(model, 1.0))
        optimizer.step()
        assert model[0].tolist() == [expected] * 2


def test_state_and_groups_can_be_assigned(device):
    optimizer = FP16_Optimizer(torch.optim.SGD(build(device).parameters(), lr=0.5))
    optimizer.state, optimizer.param_groups = state, groups = {}, [dict(optimizer.param_groups[0])]
    assert optimizer.optimizer.state is state and optimizer.optimizer.param_groups is groups


def test_a_weight_that_is_frozen_after_its_backward_still_steps(device):
    model = build(device)
    optimizer = FP16_Optimizer(torch.optim.SGD(model.parameters(), lr=0.5))
    optimizer.backward(loss_of(model, 1.0))
    model.requires_grad_(False)
    optimizer.step()
    assert model[0].tolist() == [0.5, -2.5]
