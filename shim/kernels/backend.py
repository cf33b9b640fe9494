"""Which kernels run, and why."""

from __future__ import annotations

import contextlib
import functools
import importlib
import logging
import os
from collections.abc import Iterator
from typing import Any

import torch

INTERFACE = 2  # csrc/module.cpp has the same number
_CHOICES = ("extension", "plain")
_REINSTALL = "Reinstall shim with nvcc and a C++17 compiler on PATH"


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
    try:
        module.attach(torch.Tensor)
    except RuntimeError as error:
        return None, f"{error}. Use torch 2.11 or newer"
    return module, None


def _checked(name: str, choice: str) -> str:
    if choice not in _CHOICES:
        raise ValueError(f"{name}={choice!r} is not valid. The choices are 'extension' and 'plain'.")
    return choice


extension, _missing = _load()
_environment = _checked("SHIM_KERNELS", os.environ.get("SHIM_KERNELS") or "extension")
_chosen: str | None = None


@functools.cache
def _obstacle(device: torch.device) -> str | None:
    if _missing:
        return _missing
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return "the extension has kernels for the CPU and NVIDIA GPUs only"
    if not extension.cuda_version:
        return f"the extension was built without CUDA. {_REINSTALL}"
    if problem := extension.cuda_problem(device.index or 0):
        return f"{problem} (built with CUDA {extension.cuda_version}). Reinstall with an nvcc that suits this machine"
    return None


def why_plain(device: torch.device) -> str | None:
    """Why tensors on `device` take plain torch operations. None if the extension runs them."""
    if (_chosen or _environment) == "plain":
        return "chosen with shim.kernels.use" if _chosen else "SHIM_KERNELS=plain is set"
    return _obstacle(device)


def is_native(device: torch.device) -> bool:
    """Whether the extension serves this device. An accelerator that it doesn't serve hears so once."""
    reason = why_plain(device)
    if reason and not _chosen and device.type != "cpu":
        say_slow(reason)
    return reason is None


@functools.cache
def say_slow(reason: str) -> None:
    logging.getLogger("shim").warning("shim is using its slower plain-torch kernels: %s.", reason)


@contextlib.contextmanager
def use(choice: str) -> Iterator[None]:
    """Run the "extension" or the "plain" torch kernels inside the block."""
    global _chosen
    if _checked("choice", choice) == "extension":
        for device in _devices():
            if obstacle := _obstacle(device):
                raise RuntimeError(f"The extension can't run on {device}: {obstacle}.")
    before, _chosen = _chosen, choice
    try:
        yield
    finally:
        _chosen = before


def _devices() -> list[torch.device]:
    return [torch.device("cpu"), *(torch.device("cuda", i) for i in range(torch.cuda.device_count()))]


def describe() -> str:
    """The kernels in use on each device, and why."""
    if extension is None:
        build = "none"
    elif extension.cuda_version:
        build = f"CUDA {extension.cuda_version} for {extension.architectures}, and the CPU ({extension.__file__})"
    else:
        build = f"CPU only, built with no working nvcc or with SHIM_CUDA=OFF ({extension.__file__})"
    lines = [f"torch: {torch.__version__}", f"extension: {build}"]
    for device in _devices():
        name = f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device)
        reason = why_plain(device)
        lines.append(f"{name}: plain torch kernels, because {reason}" if reason else f"{name}: extension kernels")
    if not torch.cuda.is_available():
        lines.append("cuda: torch finds no GPU")
    return "\n".join(lines)
