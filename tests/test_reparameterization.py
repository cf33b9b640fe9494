import pytest
import torch
from torch import nn

from shim.reparameterization import apply_weight_norm, remove_weight_norm


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.out = nn.Embedding(5, 3), nn.LSTM(3, 4), nn.Linear(4, 2)

    def forward(self, tokens):
        return self.out(self.rnn(self.embed(tokens))[0])


@pytest.mark.filterwarnings("ignore:RNN module weights are not part")
@pytest.mark.parametrize("hook_child", [True, False])
def test_applying_and_removing_keep_the_function_and_training_moves_it(device, hook_child):
    torch.manual_seed(0)
    model, tokens = Recurrent().to(device), torch.tensor([[1, 4], [0, 2]], device=device)
    before, keys = model(tokens), set(model.state_dict())
    apply_weight_norm(model, hook_child=hook_child)
    split = {"rnn.weight_ih_l0", "rnn.weight_hh_l0", "out.weight"}
    assert set(model.state_dict()) == (keys - split) | {key + suffix for key in split for suffix in ("_g", "_v")}
    torch.testing.assert_close(model(tokens), before)
    optimizer = torch.optim.SGD([model.out.weight_g, model.rnn.weight_hh_l0_v], 0.5)
    for _ in range(2):
        model(tokens).sum().backward()
        optimizer.step()
    after = model(tokens)
    assert not torch.allclose(after, before)
    assert set(remove_weight_norm(model).state_dict()) == keys
    torch.testing.assert_close(model(tokens), after)


@pytest.mark.parametrize(("dim", "shape"), [(0, (2, 1)), (-1, (1, 3)), (None, ())])
def test_the_norm_of_half_weights_is_taken_in_float32(dim, shape):
    layer = nn.Linear(3, 2, bias=False).half()
    nn.init.constant_(layer.weight, 1000)  # whose square is beyond float16
    apply_weight_norm(layer, "weight", dim)
    assert layer.weight_g.shape == shape
    assert layer(torch.ones(3).half()).tolist() == pytest.approx([3000, 3000], rel=2e-3)


def test_one_name_is_removed_and_an_unknown_one_is_refused():
    model = remove_weight_norm(apply_weight_norm(Recurrent()), "out.weight")
    assert {"out.weight", "rnn.weight_ih_l0_g"} <= model.state_dict().keys()
    with pytest.raises(ValueError, match=r"'out\.weight' has no weight norm"):
        remove_weight_norm(model, "out.weight")
