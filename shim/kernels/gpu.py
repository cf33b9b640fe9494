"""Compiles and loads a kernel when the extension first launches it. csrc/gpu/kernel.cpp is the other half."""

from __future__ import annotations

import ctypes
import functools
import logging
import os
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_int, c_void_p
from typing import Any

import torch

from shim.kernels import cache
from shim.kernels.nvrtc import Binary, Nvrtc

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_WAY_OUT = "Set SHIM_KERNELS=plain to train without shim's kernels."


@functools.cache
def say_once(message: str) -> None:
    logging.getLogger("shim").warning(message)


class Compiler:
    """Kernels for one architecture, such as 90, from the cache or from NVRTC. It touches no GPU."""

    def __init__(self, sources: Mapping[str, str], nvrtc: Nvrtc, architecture: int) -> None:
        self.sources, self.nvrtc, self.architecture = sources, nvrtc, architecture
        self.target = nvrtc.target(architecture)

    @classmethod
    def for_device(cls, sources: Mapping[str, str], index: int) -> Compiler:
        major, minor = torch.cuda.get_device_capability(index)
        return cls(sources, Nvrtc(int(str(torch.version.cuda).split(".")[0])), 10 * major + minor)

    def __str__(self) -> str:
        major, minor = self.nvrtc.version
        return f"compiled for {self.target} by NVRTC {major}.{minor} and kept in {cache.folder()}"

    @property
    def long_arguments(self) -> bool:
        """Whether a kernel may take 32 KB of arguments, and not just 4."""
        return self.nvrtc.version >= (12, 1) and self.architecture >= 70

    def binary(self, kernel: str) -> Binary:
        entry = cache.entry_for(self.sources, kernel, self.target, self.nvrtc.version, Nvrtc.OPTIONS)
        if binary := cache.read(entry):
            return binary
        say_once(f"shim is compiling its GPU kernels, which takes a moment. Later runs find them in {entry.parent}.")
        binary = self.nvrtc.compile(self.sources, kernel, self.target)
        try:
            cache.write(entry, binary)
        except OSError as error:
            say_once(
                f"shim can't keep its GPU kernels in {entry.parent} ({error.strerror}), so every run compiles them. "
                "Set SHIM_CACHE_DIR to a folder that you can write to."
            )
        return binary


def open_driver() -> Any:
    return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")


class Gpu:
    """One device, in the context that torch made there. It is opened only once a tensor on it is to be worked on."""

    def __init__(self, driver: Any, index: int, compiler: Compiler) -> None:
        self._driver, self._compiler = driver, compiler
        version, device, context = c_int(), c_int(), c_void_p()
        self.check(driver.cuDriverGetVersion(byref(version)))
        self.check(driver.cuDeviceGet(byref(device), index))
        self.check(driver.cuDevicePrimaryCtxRetain(byref(context), device))
        self.context = context.value
        self.long_arguments = compiler.long_arguments and version.value >= 12010

    def address_of(self, function: str) -> int | None:
        return ctypes.cast(getattr(self._driver, function), c_void_p).value

    def load(self, kernel: str) -> int | None:
        """The driver's handle of a kernel, which stays loaded for as long as the process lives."""
        try:
            return self._load(self._compiler.binary(kernel))
        except RuntimeError as error:
            raise RuntimeError(f"shim could not load a GPU kernel. {error}\n{_WAY_OUT}") from None

    def _load(self, binary: Binary) -> int | None:
        driver, module, function, mode = self._driver, c_void_p(), c_void_p(), c_int(_RELAXED_CAPTURE)
        self.check(driver.cuCtxPushCurrent_v2(c_void_p(self.context)))
        driver.cuThreadExchangeStreamCaptureMode(byref(mode))  # the first launch may be inside a graph's capture
        try:
            self.check(driver.cuModuleLoadData(byref(module), binary.image))
            self.check(driver.cuModuleGetFunction(byref(function), module, binary.symbol))
        finally:
            driver.cuThreadExchangeStreamCaptureMode(byref(mode))
            driver.cuCtxPopCurrent_v2(byref(c_void_p()))
        return function.value

    def check(self, status: int) -> None:
        if status:
            text = c_char_p()
            self._driver.cuGetErrorString(status, byref(text))
            raise RuntimeError(f"CUDA error: {(text.value or b'unknown error').decode()}")
