import pytest
import torch
import torch.nn.functional as F

from shim.torch_private.draws import draw_in_float32, has_values


@pytest.fixture
def float32_draws():
    library = draw_in_float32()
    yield
    library._destroy()
    draw_in_float32.cache_clear()


@pytest.mark.usefixtures("float32_draws")
@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "draw",
    [torch.randn_like, torch.rand_like, F.dropout, torch.Tensor.exponential_, lambda x: torch.normal(x, 2.0)],
    ids=["randn", "rand", "dropout", "exponential", "normal"],
)
def test_a_half_tensor_gets_the_numbers_of_a_float32_one(draw, half, device):
    def twice(dtype):
        torch.manual_seed(0)
        return torch.cat([draw(torch.ones(1000, dtype=dtype, device=device)) for _ in range(2)])

    torch.testing.assert_close(twice(half), twice(torch.float32).to(half))


def test_tensors_without_values_are_told_apart():
    inside = []
    torch.vmap(lambda row: (inside.append(has_values(row)), row)[1])(torch.ones(2, 2))
    others = [torch.ones(1, device="meta"), torch.ones(1).to_sparse(), torch.nn.UninitializedParameter()]
    assert has_values(torch.ones(1)) and not any([*inside, *map(has_values, others)])
