"""NVRTC, the CUDA compiler that every CUDA build of torch brings. It needs no toolkit, no driver and no GPU."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterator, Mapping, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import torch

MAIN = "gpu/main.cuh"


class Binary(NamedTuple):
    symbol: bytes  #: the kernel's mangled name
    image: bytes  #: machine code, or PTX for the driver to finish


def _folders() -> Iterator[Path]:
    """Where torch's CUDA libraries lie: in torch itself, in NVIDIA's wheels, or in a conda environment."""
    yield Path(torch.__file__).parent / "lib"
    for entry in sys.path:
        yield from sorted(Path(entry).glob("nvidia/*/lib"))
    yield from (Path(sys.prefix, name) for name in ("lib", "bin"))


def _open(major: int) -> ctypes.CDLL:
    name = f"libnvrtc.so.{'11.2' if major == 11 else major}"
    for folder in _folders():
        for path in (*folder.glob(name), *folder.glob(f"nvrtc64_{major}*_0.dll")):
            # NVRTC asks the system's loader for this companion by name, and the loader doesn't look in here.
            for builtins in folder.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    return ctypes.CDLL(name)  # a torch built against the system's CUDA


def _strings(values: Sequence[str]) -> ctypes.Array[c_char_p]:
    return (c_char_p * len(values))(*(value.encode() for value in values))


class Nvrtc:
    """The compiler of one major version of CUDA. Raises OSError if there is none."""

    #: The second lets the rules be plain C++, which the host's compiler reads too.
    OPTIONS = ("--std=c++17", "--device-as-default-execution-space")

    def __init__(self, major: int) -> None:
        self._library = _open(major)
        self._library.nvrtcGetErrorString.restype = c_char_p
        found, minor, count = c_int(), c_int(), c_int()
        self._call("nvrtcVersion", byref(found), byref(minor))
        self.version = found.value, minor.value
        self._call("nvrtcGetNumSupportedArchs", byref(count))
        self._call("nvrtcGetSupportedArchs", architectures := (c_int * count.value)())
        self.architectures = sorted(architectures)

    def target(self, architecture: int) -> str:
        """What to compile to for a GPU, such as 90. One that is newer than the compiler gets PTX."""
        known = [number for number in self.architectures if number <= architecture]
        if not known:
            raise RuntimeError(f"CUDA {self.version[0]} can't compile for sm_{architecture}, which is too old")
        return f"sm_{architecture}" if known[-1] == architecture else f"compute_{known[-1]}"

    def compile(self, sources: Mapping[str, str], kernel: str, target: str) -> Binary:
        """Compile one kernel, named by a C++ expression. `sources` has the text of each file, by name."""
        program, symbol = c_void_p(), c_char_p()
        headers = len(sources), _strings([*sources.values()]), _strings([*sources])
        self._call("nvrtcCreateProgram", byref(program), f'#include "{MAIN}"'.encode(), b"shim.cu", *headers)
        try:
            self._call("nvrtcAddNameExpression", program, kernel.encode())
            options = [*self.OPTIONS, f"--gpu-architecture={target}"]
            if self._library.nvrtcCompileProgram(program, len(options), _strings(options)):
                log = self._output(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
                raise RuntimeError(f"NVRTC could not compile {kernel} for {target}:\n{log}")
            self._call("nvrtcGetLoweredName", program, kernel.encode(), byref(symbol))
            return Binary(symbol.value or b"", self._output(program, "CUBIN" if target.startswith("sm_") else "PTX"))
        finally:
            self._library.nvrtcDestroyProgram(byref(program))

    def _output(self, program: c_void_p, kind: str) -> bytes:
        size = c_size_t()
        self._call(f"nvrtcGet{kind}Size", program, byref(size))
        self._call(f"nvrtcGet{kind}", program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise RuntimeError(f"{name} failed with {self._library.nvrtcGetErrorString(status).decode()}")
