"""Run functions on several ranks of one machine and get each rank's result back.

A function, its arguments and its result travel by pickle, so define it at the top level of a module.
It finds its rank with `torch.distributed.get_rank()`. Warnings in a rank are errors.
"""

import contextlib
import datetime
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from shim.core.loop import restore

GRACE = 2.0  # seconds that the other ranks get to report once one has failed


class RankError(AssertionError):
    """A rank raised, died or timed out. The message holds what every rank said."""


def run_ranks(function, world_size=2, backend="gloo", args=(), timeout=120.0):
    """Call `function(*args)` on fresh ranks and return the results in rank order."""
    with Ranks(world_size, backend, timeout) as ranks:
        return ranks.run(function, *args)


class Ranks:
    """Ranks that serve many calls, since starting one costs seconds. They start on demand, also after a failure."""

    def __init__(self, world_size=2, backend="gloo", timeout=120.0):
        self.world_size, self.backend, self.timeout = world_size, backend, timeout
        self._processes, self._pipes, self._folder = [], [], None

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def run(self, function, *args, **kwargs):
        """Call `function` on every rank and return the results in rank order."""
        __tracebackhide__ = True
        call = pickle.dumps((function, args, kwargs))
        timeout = self.timeout
        if not self._processes:
            self._start()
            timeout *= 2  # on a busy machine, importing torch takes a good part of it
        try:
            for pipe in self._pipes:
                with contextlib.suppress(OSError):  # a dead rank is reported below
                    pipe.send_bytes(call)
            return self._collect(timeout)
        except BaseException:
            self.close(patience=0)  # a collective may be half done, so these ranks can't serve again
            raise

    def close(self, patience=10.0):
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(patience)
            process.kill()
            process.join()
        if self._folder:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder = [], [], None

    def _start(self):
        context = multiprocessing.get_context("spawn")
        self._folder = tempfile.TemporaryDirectory(prefix="ranks-")
        store = os.path.join(self._folder.name, "store")
        for rank in range(self.world_size):
            ours, theirs = context.Pipe()
            settings = (theirs, store, rank, self.world_size, self.backend, self.timeout)
            process = context.Process(target=_serve, args=settings, daemon=True)
            process.start()
            theirs.close()
            self._processes.append(process)
            self._pipes.append(ours)

    def _collect(self, timeout):
        __tracebackhide__ = True
        waiting = {pipe: rank for rank, pipe in enumerate(self._pipes)}
        results, failures = {}, []
        deadline = time.monotonic() + timeout
        while waiting and (ready := wait(list(waiting), max(0, deadline - time.monotonic()))):
            for pipe in ready:
                rank = waiting.pop(pipe)
                try:
                    results[rank], failure = pickle.loads(pipe.recv_bytes())
                except (EOFError, OSError):
                    self._processes[rank].join(GRACE)
                    failure = f"died with exit code {self._processes[rank].exitcode}"
                if failure:
                    failures.append(f"rank {rank} {failure}")
                    deadline = min(deadline, time.monotonic() + GRACE)
        late = "was still running" if failures else f"gave no answer in {timeout:g} s"
        failures += [f"rank {rank} {late}" for rank in waiting.values()]
        if failures:
            raise RankError("\n".join(failures))
        return [results[rank] for rank in range(self.world_size)]


def _serve(pipe, store, rank, world_size, backend, timeout):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend,
        store=dist.FileStore(store, world_size),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=timeout),
    )
    with contextlib.suppress(EOFError, OSError):  # the parent closes the pipe to say that it is done
        while True:
            pipe.send_bytes(_answer(pipe.recv_bytes()))
    dist.destroy_process_group()


def _answer(call):
    try:
        function, args, kwargs = pickle.loads(call)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            warnings.filterwarnings("ignore", "Attempting to run cuBLAS")  # torch, in a process's first backward
            result = function(*args, **kwargs)
        restore.reset()
        return pickle.dumps((result, None))
    except BaseException:  # pytest's own failures are no Exception
        return pickle.dumps((None, f"raised:\n{traceback.format_exc()}"))
