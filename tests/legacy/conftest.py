import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def run():
    """Runs Python under `shim run`. The rules can't be taken back, so they never enter pytest's process."""

    def run(*words, flags=(), code=None, path=()):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("SHIM_")}
        environment = {**inherited, "PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path])), "OMP_NUM_THREADS": "1"}
        words = words if code is None else ("-c", textwrap.dedent(code), *words)
        command = [sys.executable, "-m", "shim", "run", *flags, sys.executable, *map(str, words)]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    return run
