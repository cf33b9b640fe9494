"""The choice of kernels, and what the user is told of it."""

import sys
import types

import pytest
import torch

from shim import kernels
from shim.kernels import backend as chosen
from shim.kernels import gpu


@pytest.fixture
def without_extension(monkeypatch):
    monkeypatch.setitem(sys.modules, "_shim_kernels", None)
    extension, missing = chosen._load()
    monkeypatch.setattr(chosen, "extension", extension)
    monkeypatch.setattr(chosen, "_missing", missing)
    for cached in (chosen._obstacle, gpu.say_once):
        cached.cache_clear()
    yield
    chosen._obstacle.cache_clear()


def test_info_names_the_kernels(device):
    assert any(line.startswith(device) and "extension kernels" in line for line in kernels.describe().splitlines())
    with kernels.use("plain"):
        assert "cpu: plain torch kernels, because chosen" in kernels.describe()


def test_a_missing_extension_is_explained_and_a_gpu_is_told_once(without_extension, caplog):
    assert "the extension was not built. Reinstall" in kernels.describe()
    assert not kernels.is_native(torch.device("cpu"))
    assert not caplog.records
    assert not kernels.is_native(torch.device("cuda", 0))
    assert not kernels.is_native(torch.device("cuda", 0))
    assert ["slower plain-torch kernels" in record.getMessage() for record in caplog.records] == [True]
    with pytest.raises(RuntimeError, match="not built"), kernels.use("extension"):
        pass


def test_an_extension_of_another_version_is_not_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "_shim_kernels", types.SimpleNamespace(interface=0, __file__="old.so"))
    extension, reason = chosen._load()
    assert extension is None
    assert "old.so belongs to another version" in reason


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match=r"'fast'.*'extension' and 'plain'"), kernels.use("fast"):
        pass


def test_blocks_may_end_in_any_order_as_those_of_two_threads_do():
    first, second, cpu = kernels.use("plain"), kernels.use("plain"), torch.device("cpu")
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert not kernels.is_native(cpu)
    second.__exit__(None, None, None)
    assert kernels.is_native(cpu)
