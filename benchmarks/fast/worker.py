"""Each contender has a process of its own, with its own caches and memory."""

from __future__ import annotations

import multiprocessing
import os
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import torch

from ..measure import now, release
from .scripts import SCRIPTS, Script
from .styles import STYLES

_processes = multiprocessing.get_context("spawn")


def warm_up(script: Script) -> dict[str, float]:
    start = time.perf_counter()
    for _ in range(script.warmup):
        loss = script.step().item()
    seconds = time.perf_counter() - start
    reserved = torch.cuda.memory_reserved() / 2**20 if script.device == "cuda" else torch.nan
    release(script.device)
    return {"steps": script.warmup, "seconds": seconds, "loss": loss, "reserved MiB": reserved}


def sample(script: Script, max_norm: float | None) -> float:
    """Milliseconds a step, with the host free to run ahead of the GPU as it does in training."""
    script.max_norm = max_norm
    start = now(script.device)
    for _ in range(script.stride):
        script.step()
    elapsed = now(script.device) - start
    if script.style.skipped(script.optimizer):
        raise RuntimeError("A step overflowed and was skipped, so the figure would not be that of a real step.")
    return elapsed / script.stride


def _serve(parent: Connection, name: str, style: str, device: str, tiny: bool, cache: str) -> None:
    os.environ.update(SHIM_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
    try:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        with torch.device(device):
            script = SCRIPTS[name][1](STYLES[style](device), tiny)
        while True:
            function, args = parent.recv()
            parent.send(function(script, *args))
    except EOFError:
        pass
    except Exception:
        parent.send(RuntimeError(traceback.format_exc()))


class Worker:
    """One script in one style."""

    def __init__(self, name: str, style: str, device: str, tiny: bool, cache: str) -> None:
        self.connection, theirs = _processes.Pipe()
        self.process = _processes.Process(target=_serve, args=(theirs, name, style, device, tiny, cache))
        self.process.start()
        theirs.close()

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """`function(script, *args)`, in the worker's process."""
        self.connection.send((function, args))
        if isinstance(answer := self.connection.recv(), Exception):
            raise answer
        return answer

    def close(self) -> None:
        self.connection.close()
        self.process.join()
