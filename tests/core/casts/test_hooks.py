import pytest
import torch
from torch import nn

import shim as amp

PLACES = {
    "parameter": lambda layer, hook: layer.weight.register_hook(lambda grad: hook()),
    "accumulated": lambda layer, hook: layer.weight.register_post_accumulate_grad_hook(lambda weight: hook()),
    "module": lambda layer, hook: layer.register_full_backward_hook(lambda *_: hook()),
    "before the module": lambda layer, hook: layer.register_full_backward_pre_hook(lambda *_: hook()),
    "old style": lambda layer, hook: layer.register_backward_hook(lambda *_: hook()),
    "output": lambda layer, hook: layer.register_forward_hook(lambda _, x, y: y.register_hook(lambda _: hook()) and y),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize(("level", "dtype"), [("O1", torch.float16), ("O4", torch.bfloat16)])
@pytest.mark.parametrize("place", PLACES)
def test_casts_hold_in_a_hook(place, level, dtype, early, device, single):
    model, seen = nn.Sequential(nn.Linear(4, 4)).to(device), []

    def hook():
        seen.append(single.to(dtype) @ single)
        with amp.disable_casts():
            seen.append(single @ single)

    want = [single.to(dtype) @ single.to(dtype), single @ single]
    steps = [lambda: PLACES[place](model[0], hook), lambda: amp.initialize(model, opt_level=level, verbosity=0)]
    for step in steps if early else reversed(steps):
        step()
    model(single.clone().requires_grad_()).sum().backward()
    torch.testing.assert_close(seen, want, rtol=0, atol=0)


def test_a_hook_may_return_another_dtype_and_leaves_the_formulas_uncast(on, device, single):
    x, layer, flip = single.clone().requires_grad_(), nn.Tanh(), torch.eye(4, device=device).flip(0)
    layer.register_full_backward_hook(lambda module, made, received: (received[0] @ flip,))
    with amp.disable_casts():
        y = x @ single
    handle = y.register_hook(lambda grad: 2 * grad @ flip)
    layer(y).backward(flip, retain_graph=True)
    with amp.disable_casts():
        assert torch.equal(x.grad, 2 * flip @ single.t())
        handle.remove()
        assert torch.equal(torch.autograd.grad(y, x, flip)[0], flip @ single.t())


def test_a_hook_from_an_uncast_block_stays_uncast(on, single):
    x = single.clone().requires_grad_()
    with amp.disable_casts():
        x.register_hook(lambda grad: grad @ single)
        want = single @ single
    x.backward(single)
    assert torch.equal(x.grad, want)
