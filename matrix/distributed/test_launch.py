"""The launcher must never let a rank fail unseen. One rank is enough to show it, and starts in half the time."""

import os
import time

import pytest

from matrix.distributed.launch import RankError, Ranks, run_ranks


def test_an_exception_comes_back_with_its_traceback():
    with pytest.raises(RankError, match=r"(?s)rank 0 raised:\nTraceback.*ValueError.*'seven'"):
        run_ranks(int, world_size=1, args=("seven",))


def test_a_hang_and_a_death_are_reported_and_ranks_restart():
    with Ranks(world_size=1, timeout=0.1) as ranks:
        with pytest.raises(RankError, match=r"rank 0 gave no answer in 0\.2 s"):
            ranks.run(time.sleep, 600)
        ranks.timeout = 120
        with pytest.raises(RankError, match="rank 0 died with exit code 3"):
            ranks.run(os._exit, 3)
