"""The scale update, the step ledger and the clipping factor."""

import math
import random
import struct

import pytest
import torch

from shim import kernels
from shim.kernels.settings import LEDGER_SIZE, RING_SIZE, Counter, ScaleSettings, Slot

pytestmark = pytest.mark.usefixtures("backend", "waits")
RULE = ScaleSettings(dynamic=True, window=3, floor=0.25, ceiling=16, neutral=1, loss_id=2)


def scales(device, start, passes, rule=RULE, ledgers=()):
    """Passes are written as '.' (clean), 'x' (overflow) and 'n' (overflow with a NaN loss)."""
    scale = torch.tensor(float(start), device=device)
    counters = torch.zeros(len(Counter), dtype=torch.int32, device=device)
    for kind in passes:
        overflow = torch.tensor([kind != "."], dtype=torch.int32, device=device)
        loss = torch.tensor(math.nan if kind == "n" else 1.0, device=device)
        kernels.update_scale(scale, counters, overflow, loss, ledgers, rule)
        yield scale.item()


@pytest.mark.parametrize(
    ("start", "passes", "want"),
    [
        (4, "......", [4, 4, 8, 8, 8, 16]),
        (16, "...", [16, 16, 16]),
        (4, "..x...", [4, 4, 2, 2, 2, 4]),
        (1, "xx.", [0.5, 0.25, 0.25]),
        (1, "xxx.", [0.5, 0.25, 0.25, 1]),  # even the floor overflowed, so the scale was not to blame
        (4, "nnnn.", [2, 1, 1, 1, 1]),
        (0.5, "nn", [0.5, 0.5]),
    ],
)
def test_dynamic_scale(device, start, passes, want):
    assert list(scales(device, start, passes)) == want


def test_a_static_scale_stays_and_marks_nothing(device):
    ledger = torch.zeros(LEDGER_SIZE, dtype=torch.int32, device=device)
    assert set(scales(device, 4, "x....n", RULE._replace(dynamic=False), [ledger])) == {4}
    assert not ledger.any()


def test_ledgers_count_and_log_skips(device):
    passes = random.Random(0).choices(".x", k=3 * RING_SIZE)
    ledgers = [torch.zeros(LEDGER_SIZE, dtype=torch.int32, device=device) for _ in range(2)]
    skips, streak = [], 0
    for kind, scale in zip(passes, scales(device, 8, passes, ledgers=ledgers), strict=True):
        skips += [scale] * (kind == "x")
        streak = streak + 1 if kind == "x" else 0
        for ledger in ledgers:
            assert ledger[Slot.PENDING] == (kind == "x")
            kernels.finish_step(ledger)
            assert ledger[[Slot.PENDING, Slot.SKIPPED, Slot.STREAK]].tolist() == [0, len(skips), streak]
    assert len(skips) > RING_SIZE
    assert ledgers[1][Slot.TAKEN] == passes.count(".")
    ring = ledgers[1][Slot.RING :].view(-1, 2).tolist()
    for i in range(len(skips) - RING_SIZE, len(skips)):
        assert ring[i % RING_SIZE] == [RULE.loss_id, *struct.unpack("i", struct.pack("f", skips[i]))]


@pytest.mark.parametrize(("square", "want"), [(0.0, 1), (0.0025, 1), (1.0, 0.1), (math.inf, 0), (math.nan, math.nan)])
def test_clip_factor(device, square, want):
    norm, factor = kernels.clip_factor([torch.full((n,), square, device=device) for n in (600, 0, 300)], 3)
    assert norm.item() == pytest.approx(30 * math.sqrt(square), nan_ok=True, rel=1e-5)
    assert factor.item() == pytest.approx(want, nan_ok=True)


@pytest.mark.parametrize("sizes", [(0, 700), (700, 0), (1, 699), (300, 400), (300, 1, 399)], ids=str)
def test_clip_factor_is_the_same_however_the_norms_are_split(device, backend, sizes):
    squares = torch.rand(700, generator=torch.Generator().manual_seed(0)).to(device)
    parts = [part.clone() for part in squares.split(sizes)]
    torch.testing.assert_close(kernels.clip_factor(parts, 2.0), kernels.clip_factor([squares], 2.0), rtol=0, atol=0)


def test_clear_flag_leaves_its_neighbours(device, backend):
    flags = torch.ones(3, dtype=torch.int32, device=device)
    kernels.clear_flag(flags[1:2])
    assert flags.tolist() == [1, 0, 1]
