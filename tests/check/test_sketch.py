import pytest
import torch

from shim.check.compare import Agreement
from shim.check.probe.follower import Follower
from shim.check.probe.sketch import WIDTH, sketch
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


def test_a_long_check_stores_few_steps_and_loses_none():
    follower, one = Follower(), torch.ones(1)
    fields = dict.fromkeys(Step.__annotations__, one) | dict(names=(), late=False, overflowed=False)
    written = [follower.hold(Step(**fields | {"number": n}), flush=n == 5000) for n in range(1, 5001)]
    written = [step for step in written if step]
    assert len(written) == 40
    assert sum(step.update.item() for step in written) == 5000
