"""A backward pass that goes round `scale_loss` gets one warning, and a correct one gets none."""

import pytest
import torch
from torch import nn

import shim as amp


def build(device, level):
    models = [nn.Linear(2, 2).to(device) for _ in range(2)]
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    amp.initialize(models, optimizers, opt_level=level, loss_scale=4, verbosity=0)
    return nn.Sequential(*models), optimizers


def unscaled_backward(loss, optimizers):
    with amp.scale_loss(loss, optimizers):
        loss.backward()


def late_backward(loss, optimizers):
    with amp.scale_loss(loss, optimizers) as scaled:
        pass
    scaled.backward()


def optimizer_left_out(loss, optimizers):
    with amp.scale_loss(loss, optimizers[0]) as scaled:
        scaled.backward()


@pytest.mark.parametrize(
    ("mistake", "level", "remedy"),
    [
        (unscaled_backward, "O1", "tensor that amp.scale_loss yields"),
        (unscaled_backward, "O2", "tensor that amp.scale_loss yields"),
        (late_backward, "O1", "inside the `with` block"),
        (optimizer_left_out, "O1", "every optimizer"),
        (optimizer_left_out, "O2", "every optimizer"),
    ],
)
def test_a_mistake_warns_once(device, mistake, level, remedy):
    model, optimizers = build(device, level)
    with pytest.warns(UserWarning, match=remedy) as heard:
        for _ in range(3):
            model.zero_grad()
            mistake(model(torch.ones(2, device=device)).sum(), optimizers)
            for optimizer in optimizers:
                optimizer.step()
    assert sum(remedy in str(warning.message) for warning in heard) == 1


@pytest.mark.parametrize("set_to_none", [True, False])
def test_an_optimizer_may_do_without_scaling(device, set_to_none, recwarn):
    model, optimizers = build(device, "O1")
    x = torch.ones(2, device=device)
    optimizer_left_out(model(x).sum(), optimizers)
    model[1].zero_grad(set_to_none)
    model[1](x).sum().backward()
    optimizers[1].step()
    assert not [warning for warning in recwarn if "scale" in str(warning.message)]
