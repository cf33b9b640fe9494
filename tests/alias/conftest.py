import os
import sys

import pytest

from shim.alias.names import MODULES


@pytest.fixture(autouse=True)
def _no_alias_before_or_after(monkeypatch):
    """Each test starts without the alias, even when pytest itself runs under `python -m shim run`."""

    def forget():
        names = [name for name in sys.modules if name.partition(".")[0] in ("apex", *MODULES)]
        return {name: sys.modules.pop(name) for name in names}

    others = [finder for finder in sys.meta_path if not hasattr(finder, "serves_apex_from_shim")]
    monkeypatch.setattr(sys, "meta_path", others)
    for name in ("PYTHONPATH", "SHIM_STARTUP"):
        monkeypatch.setenv(name, "")
        del os.environ[name]
    monkeypatch.setenv("SHIM_LEGACY", "0")  # its rules would outlast the test
    before = forget()
    yield
    forget()
    sys.modules.update(before)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Installs files, given as {path: text}, in a folder on sys.path."""

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)
        return tmp_path

    return write
