"""Which kernels run, and why."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from shim.kernels import gpu
from shim.torch_private import tensors as private
from shim.torch_private import versions

INTERFACE = 3  # csrc/module.cpp has the same number
_CHOICES = ("extension", "plain")
_REINSTALL = "Reinstall shim with a C++17 compiler on PATH"


@functools.cache
def _compiler(index: int) -> gpu.Compiler:
    return gpu.Compiler.for_device(extension.gpu_sources(), index)


def _open_gpu(index: int) -> gpu.Gpu:
    return gpu.Gpu(gpu.open_driver(), index, _compiler(index))


def _load() -> tuple[Any, str | None]:
    """The extension, or why it can't be used at all."""
    try:
        module = importlib.import_module("_shim_kernels")
    except ModuleNotFoundError:
        return None, f"the extension was not built. {_REINSTALL}"
    except ImportError as error:
        return None, f"the extension does not load ({error}). {_REINSTALL}"
    if module.interface != INTERFACE:
        return None, f"the extension at {module.__file__} belongs to another version. {_REINSTALL}"
    module.attach(versions.EXCHANGE_API, private.current_stream)
    module.attach_gpus(_open_gpu)
    return module, None


@dataclass(eq=False)
class _Block:
    choice: str


def _checked(name: str, choice: str) -> str:
    if choice not in _CHOICES:
        raise ValueError(f"{name}={choice!r} is not valid. The choices are 'extension' and 'plain'.")
    return choice


extension, _missing = _load()
_environment = _checked("SHIM_KERNELS", os.environ.get("SHIM_KERNELS") or "extension")
_blocks: list[_Block] = []  #: the open `use` blocks of all threads. The latest counts.


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    if _missing:
        return _missing
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return "the extension has kernels for the CPU and NVIDIA GPUs only"
    try:
        _compiler(device.index or 0)
    except OSError as error:
        return f"NVRTC, the compiler that comes with torch, does not load ({error}). Reinstall torch"
    except RuntimeError as error:
        return str(error)
    return None


def why_plain(device: torch.device) -> str | None:
    """Why tensors on `device` take plain torch operations. None if the extension runs them."""
    for block in _blocks[-1:]:
        return "chosen with shim.kernels.use" if block.choice == "plain" else _obstacle(device)
    return "SHIM_KERNELS=plain is set" if _environment == "plain" else _obstacle(device)


def is_native(device: torch.device) -> bool:
    """Whether the extension serves this device. An accelerator that it doesn't serve hears so once."""
    reason = why_plain(device)
    if reason and not _blocks and device.type != "cpu":
        say_slow(reason)
    return reason is None


def say_slow(reason: str) -> None:
    gpu.say_once(f"shim is using its slower plain-torch kernels: {reason}.")


@contextlib.contextmanager
def use(choice: str) -> Iterator[None]:
    """Run the "extension" or the "plain" torch kernels inside the block, in every thread."""
    if _checked("choice", choice) == "extension":
        for device in _devices():
            if obstacle := _obstacle(device):
                raise RuntimeError(f"The extension can't run on {device}: {obstacle}.")
    _blocks.append(block := _Block(choice))
    try:
        yield
    finally:
        _blocks.remove(block)  # threads need not leave in the order in which they came


def _devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]


def describe() -> str:
    """The kernels in use on each device, and why."""
    lines = [f"torch: {torch.__version__}", f"extension: {extension.__file__ if extension else 'none'}"]
    for device in _devices():
        name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
        if reason := why_plain(device):
            lines.append(f"{name}: plain torch kernels, because {reason}")
        else:
            lines.append(
                f"{name}: extension kernels" + (f", {_compiler(device.index)}" if device.type == "cuda" else "")
            )
    if not torch.cuda.is_available():
        lines.append("cuda: torch finds no GPU")
    return "\n".join(lines)
