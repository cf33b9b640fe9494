"""Every kernel compiles, with each NVRTC, for the oldest and the newest GPU that it knows. This needs no GPU.

`nox -s kernels` installs the compilers and names this file, which pytest would otherwise pass over.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from shim.kernels.backend import extension
from shim.kernels.gpu import Compiler
from shim.kernels.nvrtc import Nvrtc
from shim.kernels.plain import RULES

LONG_TABLE = "32512"


def test_the_list_has_a_kernel_for_every_rule():
    listed = " ".join(extension.gpu_kernels()).lower()
    assert [rule for rule in RULES if f"walk_chunks<shim::{rule.replace('_', '')}," not in listed] == []


@pytest.mark.parametrize("end", [0, -1], ids=["oldest", "newest"])
@pytest.mark.parametrize("cuda", [11, 12, 13])
def test_every_kernel_compiles(cuda, end, tmp_path, monkeypatch):
    monkeypatch.setenv("SHIM_CACHE_DIR", str(tmp_path))
    nvrtc = Nvrtc(cuda)
    assert nvrtc.version[0] == cuda
    compiler = Compiler(extension.gpu_sources(), nvrtc, nvrtc.architectures[end])
    kernels = [name for name in extension.gpu_kernels() if compiler.long_arguments or LONG_TABLE not in name]
    with ThreadPoolExecutor(2) as pool:
        for symbol, image in pool.map(compiler.binary, kernels):
            assert image.startswith(b"\x7fELF") and symbol in image


@pytest.mark.parametrize("cuda", [11, 12, 13])
def test_a_gpu_newer_than_the_compiler_gets_ptx(cuda):
    nvrtc, kernel = Nvrtc(cuda), extension.gpu_kernels()[-1]
    symbol, image = nvrtc.compile(extension.gpu_sources(), kernel, nvrtc.target(990))
    assert b".entry " + symbol in image


def test_a_compile_error_comes_with_the_compilers_words():
    with pytest.raises(RuntimeError, match=r"(?s)could not compile.*nonsense"):
        Nvrtc(13).compile({"gpu/main.cuh": "nonsense"}, "kernel", "sm_90")
