import pytest
import torch

import shim as amp
from shim.mlp import MLP


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("name", "activate"), [("none", torch.clone), ("relu", torch.relu), ("sigmoid", torch.sigmoid)]
)
def test_every_layer_is_activated(device, bias, name, activate):
    torch.manual_seed(0)
    model, x = MLP([3, 8, 4], bias, name).to(device), torch.randn(5, 3, device=device)
    state, want = dict(model.named_parameters()), x
    assert list(state) == (["weight_0", "bias_0", "weight_1", "bias_1"] if bias else ["weight_0", "weight_1"])
    for i in range(2):
        want = activate(want @ state[f"weight_{i}"].T + state.get(f"bias_{i}", 0))
    found = model(x)
    torch.testing.assert_close(found, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), model.weights + model.biases) for y in (found, want)))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_it_runs_in_mixed_precision(device, level):
    torch.manual_seed(0)
    model, x = MLP([3, 8, 4]).to(device), torch.randn(5, 3, device=device)
    want = model(x)
    torch.testing.assert_close(amp.initialize(model, opt_level=level, verbosity=0)(x).float(), want, rtol=0, atol=5e-3)


def test_an_unknown_activation_lists_the_choices():
    with pytest.raises(TypeError, match=r"'gelu'.*sigmoid"):
        MLP([1, 1], activation="gelu")
