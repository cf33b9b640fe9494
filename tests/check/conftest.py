import pytest

from matrix.check import loop, warm
from shim.check import check, processes


@pytest.fixture
def checked(monkeypatch, tmp_path):
    """Checks the small script of `matrix.check.loop`, with these slots filled."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(processes, "spawn", warm.Forked)

    def run(levels="O2", steps=4, words=(), timeout=60, seed=0, **slots):
        command = [loop.write(tmp_path, **slots).name, *words]
        return check(command, levels=levels, steps=steps, timeout=timeout, seed=seed)

    return run
