"""A compiled kernel is kept, and nothing that happens to the cache gives a wrong kernel or an error."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from shim.kernels import cache, gpu
from shim.kernels.nvrtc import Binary, Nvrtc


class CountingNvrtc(Nvrtc):
    def __init__(self, version=(12, 4)):
        self.version, self.architectures, self.compiled = version, [50, 70, 80, 90], 0

    def compile(self, sources, kernel, target):
        self.compiled += 1
        return Binary(b"symbol", f"\0{sources}\0{kernel}\0{target}\0{self.version}".encode() * 500)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHIM_CACHE_DIR", str(tmp_path / "my cache"))
    gpu.say_once.cache_clear()
    return tmp_path / "my cache"


def run(kernel="adam", text="1", version=(12, 4), architecture=90):
    """As a new process would. Returns whether it had to compile."""
    compiler = gpu.Compiler({"a.h": text}, nvrtc := CountingNvrtc(version), architecture)
    assert compiler.binary(kernel) == CountingNvrtc(version).compile(compiler.sources, kernel, compiler.target)
    return bool(nvrtc.compiled)


def test_the_first_run_says_why_it_waits_and_later_ones_are_silent(folder, caplog):
    assert run() and run("sgd")
    assert [str(folder) in message and "compiling" in message for message in caplog.messages] == [True]
    gpu.say_once.cache_clear()
    assert not run() and not run("sgd")
    assert len(caplog.messages) == 1


@pytest.mark.parametrize("change", [{"text": "2"}, {"version": (12, 6)}, {"architecture": 80}], ids=str)
def test_another_shim_cuda_or_gpu_has_entries_of_its_own(change):
    assert [run(), run(**change), run(), run(**change)] == [True, True, False, False]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b"?" + b[100:]])
def test_a_damaged_entry_is_replaced(folder, damage):
    run()
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [run(), run()] == [True, False]


def test_an_entry_under_another_kernels_name_is_not_used(folder):
    run("adam"), run("sgd")
    one, other = folder.iterdir()
    one.write_bytes(other.read_bytes())
    assert sorted([run("adam"), run("sgd")]) == [False, True]


def test_a_write_that_is_cut_short_leaves_no_entry(folder, monkeypatch):
    def half_written(path, data):
        path.write_text("half")
        assert not list(folder.glob("*.kernel")), "a kill at this moment would leave a broken entry"
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(folder), "write_bytes", half_written)
        run()
    assert not list(folder.iterdir())
    assert [run(), run()] == [True, False]


def test_many_writers_at_once_leave_one_entry_each(folder):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [f"kernel {i // 8}" for i in range(80)]))
    assert [path.suffix for path in folder.iterdir()] == [".kernel"] * 10
    assert not any(run(f"kernel {i}") for i in range(10))


def test_without_a_place_to_write_every_run_compiles_and_is_told_the_remedy(folder, caplog):
    folder.touch()  # a file in the folder's place stops even root
    assert run() and run()
    assert sum("Set SHIM_CACHE_DIR" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("own", "general", "want"),
    [("", "", "home/.cache/shim"), ("", "~/xdg", "home/xdg/shim"), ("~/mine", "~/xdg", "home/mine")],
)
def test_where_the_cache_lies(monkeypatch, tmp_path, own, general, want):
    variables = {"HOME": str(tmp_path / "home"), "SHIM_CACHE_DIR": own, "XDG_CACHE_HOME": general}
    monkeypatch.setattr(os, "environ", variables)
    assert cache.folder() == tmp_path / want


def test_a_gpu_gets_its_own_machine_code_or_else_ptx():
    assert [CountingNvrtc().target(n) for n in (50, 90, 86, 120)] == ["sm_50", "sm_90", "compute_80", "compute_90"]
    with pytest.raises(RuntimeError, match="sm_35, which is too old"):
        CountingNvrtc().target(35)
