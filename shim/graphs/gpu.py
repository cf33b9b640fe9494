"""Everything that this package asks of a GPU. The tests put a CPU stand-in in its place."""

from __future__ import annotations

import contextlib
import functools
import gc
import statistics
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from shim.torch_private import graphs as private

Result = TypeVar("Result")
Replay = Callable[[], None]

#: Held while capturing or measuring: CUDA's generator takes part in one capture at a time.
exclusive = threading.RLock()
_LONGEST_IDLE_LAUNCH = 5e-4  # seconds: an idle H200 takes 0.02 ms, and a crowded one over 1


class Gpu:
    """One CUDA device."""

    borrow = staticmethod(private.borrow)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.name = torch.cuda.get_device_name(device)
        self.generator = torch.cuda.default_generators[device.index]
        self._side = torch.cuda.Stream(device)
        self._failed: list[torch.cuda.CUDAGraph] = []

    def current_stream(self) -> Hashable:
        return private.stream_id(self.device)

    def new_pool(self) -> Any:
        """Memory for graphs. It lasts as long as any graph that was captured into it."""
        return torch.cuda.graph_pool_handle()

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        """Work on the stream of the captures, in order with the caller's. Libraries set themselves up there."""
        caller = torch.cuda.current_stream(self.device)
        self._side.wait_stream(caller)
        try:
            with torch.cuda.stream(self._side):
                yield
        finally:
            caller.wait_stream(self._side)

    def capture(self, work: Callable[[], Result], pool: Any) -> tuple[Replay, Result]:
        """Record the kernels of `work` without running them. Its result is what each replay fills in."""
        graph = torch.cuda.CUDAGraph()
        with exclusive, no_collection(), self.side_stream():
            private.drop_cublas_workspaces()  # so that the graph's lie in its pool, where nobody else frees them
            # In the default mode, a DataLoader's thread would end the capture by pinning memory.
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                result = work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph, pool)
                raise
            finally:
                private.drop_cublas_workspaces()
        return graph.replay, result

    def _abandon(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        with contextlib.suppress(RuntimeError, UserWarning):
            graph.capture_end()
        private.stop_allocating_to(pool, self.device)
        self._failed.append(graph)  # torch's allocators may still point to it
        # The generator refuses to work until some capture has ended well.
        harmless = torch.cuda.CUDAGraph()
        harmless.capture_begin(capture_error_mode="thread_local")
        torch.zeros(1, device=self.device)
        harmless.capture_end()

    def seconds(self, work: Callable[[], object]) -> float:
        torch.cuda.synchronize(self.device)
        start = time.perf_counter()
        work()
        torch.cuda.synchronize(self.device)
        return time.perf_counter() - start

    def is_busy(self) -> bool:
        """Whether other work holds the device, so that even the smallest kernel has to wait for its turn."""
        scratch = torch.empty(1, device=self.device)
        return statistics.median(self.seconds(scratch.zero_) for _ in range(9)) > _LONGEST_IDLE_LAUNCH

    def release_unused_memory(self) -> None:
        torch.cuda.empty_cache()

    def free_bytes(self) -> int:
        return torch.cuda.mem_get_info(self.device)[0]

    def reserved_bytes(self) -> int:
        return torch.cuda.memory_reserved(self.device)


@contextlib.contextmanager
def no_collection() -> Iterator[None]:
    """Freeing an old graph would end a capture, and a trace makes millions of objects that are slow to go through."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@functools.cache
def of(device: torch.device) -> Gpu | None:
    return Gpu(device) if device.type == "cuda" else None


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def random_state(gpu: Gpu, state: Tensor | None = None) -> Iterator[None]:
    """A block that draws from `state`, or from where the generator stands, and leaves the script's streams alone."""
    outside = torch.get_rng_state(), gpu.generator.get_state()
    if state is not None:
        gpu.generator.set_state(state)
    try:
        yield
    finally:
        torch.set_rng_state(outside[0])
        gpu.generator.set_state(outside[1])
