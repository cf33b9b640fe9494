"""Clocks, interleaved sampling, and a record of the machine."""

from __future__ import annotations

import contextlib
import gc
import platform
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from shim import kernels

Cell = dict[str, Any]  #: a median, its quartiles and the samples, or else an "error"
Row = dict[str, Cell]  #: by contender


def environment(device: str) -> dict[str, str]:
    found = {"device": "CPU", "torch": torch.__version__, "Python": platform.python_version()}
    if device == "cuda":
        found.update(device=torch.cuda.get_device_name(), CUDA=torch.version.cuda)
        found["cuDNN"] = str(torch.backends.cudnn.version())
    return {**found, "kernels": kernels.describe()}


def now(device: str) -> float:
    """Wall-clock milliseconds, once the device is idle."""
    if device == "cuda":
        torch.cuda.synchronize()
    return 1e3 * time.perf_counter()


def release(device: str) -> None:
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()


def summary(samples: list[float]) -> Cell:
    values = torch.tensor(samples, dtype=torch.float64)
    low, median, high = values.quantile(values.new_tensor([0.25, 0.5, 0.75])).tolist()
    return {"median": median, "low": low, "high": high, "samples": samples}


@contextlib.contextmanager
def recording_failure(row: Row, name: str) -> Iterator[None]:
    """One contender's failure is printed and kept, and the others go on."""
    try:
        yield
    except Exception as error:
        print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
        row[name] = {"error": f"{type(error).__name__}: {error}"}


def interleave(setups: Mapping[str, Callable[[], Callable[[], float]]], warmup: int, repeats: int) -> Row:
    """Each setup gives a function that takes one sample. They take turns, so that drift touches all alike."""
    row: Row = {}
    samplers = {}
    for name, setup in setups.items():
        with recording_failure(row, name):
            samplers[name] = setup()
    samples: dict[str, list[float]] = {name: [] for name in samplers}
    for turn in range(warmup + repeats):
        for name in list(samplers)[:: -1 if turn % 2 else 1]:
            if name not in row:
                with recording_failure(row, name):
                    samples[name].append(samplers[name]())
    return {name: row.get(name) or summary(samples[name][warmup:]) for name in setups}
