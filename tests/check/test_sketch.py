import pytest
import torch

from shim.check.compare import Agreement
from shim.check.probe.follower import Follower
from shim.check.probe.sketch import WIDTH, extents, sketch, sketches
from shim.check.trace import Step


@pytest.mark.parametrize("shape", [(3,), (WIDTH, WIDTH), (64, 3, 7, 7), (1100, 1000)])
def test_sketches_keep_the_cosine_and_the_norm_ratio(shape, device):
    generator = torch.Generator().manual_seed(0)
    reference = 1 + torch.randn(shape, generator=generator)
    other = 3 * (reference + 0.1 * torch.randn(shape, generator=generator))
    exact = Agreement.of(other.flatten(), reference.flatten())
    seen = Agreement.of(sketch(other.to(device)).cpu(), sketch(reference.to(device)).cpu())
    assert 1 - seen.cosine.item() == pytest.approx(1 - exact.cosine.item(), rel=0.35)
    assert seen.ratio.item() == pytest.approx(exact.ratio.item(), rel=0.015)


def test_a_change_of_one_element_in_a_million_shows_exactly():
    before = torch.ones(1000, 1000)
    after = before.clone()
    after[567, 89] += 2**-20
    assert (sketch(after) - sketch(before)).norm() == 2**-20


def test_the_layout_makes_no_difference():
    dense = torch.arange(2400.0).view(2, 3, 20, 20)
    for other in (dense.to(memory_format=torch.channels_last), dense.to_sparse()):
        assert sketch(other).equal(sketch(dense))


def test_each_tensor_of_a_list_gets_its_own_row(device):
    shapes = [(3,), (400_000,), (20, 30), (0,), (400_000,), (600,), (), (400_000,), (3,), (1100, 1000)]
    tensors = [torch.randn(shape, device=device).relu() for shape in shapes]
    tensors += [tensors[2].half(), tensors[2].to_sparse(), torch.randn(600, dtype=torch.complex64), tensors[0].cpu()]
    want = torch.stack([torch.zeros(WIDTH), *(sketch(tensor).cpu() for tensor in tensors)])
    torch.testing.assert_close(sketches([None, *tensors]), want, rtol=1e-12, atol=1e-12)
    assert sketches([None, *tensors], stack=False).equal(want)


def test_extents_are_the_largest_magnitude_the_norm_and_the_share_of_zeros(device):
    values = ([3, -4, 0, 0], [], [1, 1, 1, 1], [torch.inf, 0])
    tensors = [torch.tensor(each, dtype=torch.float16, device=device) for each in values]
    want = [[4, 5, 0.5], [0, 0, 0], [1, 2, 0], [torch.inf, torch.inf, 0.5], [0, 0, 0]]
    assert extents([*tensors, None]).tolist() == want


def test_a_long_check_stores_few_steps_and_loses_none():
    follower, one = Follower(), torch.ones(1)
    fields = dict.fromkeys(Step.__annotations__, one) | dict(names=(), late=False, overflowed=False)
    written = [follower.hold(Step(**fields | {"number": n}), flush=n == 5000) for n in range(1, 5001)]
    written = [step for step in written if step]
    assert len(written) == 40
    assert sum(step.update.item() for step in written) == 5000
