"""Two ranks under torchrun."""

import socket
import subprocess
from pathlib import Path

import pytest

from shim.check import check

SCRIPT = Path(__file__).parent / "scripts/ranks.py"


@pytest.fixture(autouse=True)
def _warm_runs(monkeypatch):
    """These runs are real processes."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def checked(how):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    report = check([*launcher, SCRIPT, how], levels="O2", steps=5)
    left = subprocess.run(["ps", "-e", "-ww", "-o", "args="], capture_output=True, text=True, check=True).stdout
    assert f"{SCRIPT} {how}" not in left
    return report


def test_ddp_is_safe_and_survives_an_overflow():
    report = checked("ddp")
    assert report.safe and report.levels[0].injected_overflow == "survived", str(report)


def test_averaging_the_half_gradients_by_hand_is_found():
    report = checked("by-hand")
    assert report.status == 1 and report.levels[0].faults[0].line.endswith("# here"), str(report)
