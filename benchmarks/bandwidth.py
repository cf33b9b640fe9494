"""Bytes a second through the Adam and unscale kernels as O2 uses them, beside a plain copy on the same device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch

from shim import kernels

from . import workloads
from .measure import Row, interleave, now
from .suites import Settings

LAUNCHES = 3


def device_time(run: Callable[[], object], busy: Callable[[], object], device: str) -> float:
    """Milliseconds a call. On a GPU, `busy` fills the queue first, so the host runs ahead and its cost stays out."""
    if device == "cpu":
        began = now(device)
        run()
        return now(device) - began
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for _ in range(LAUNCHES):
        busy()
    start.record()
    for _ in range(LAUNCHES):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / LAUNCHES


def bandwidth(name: str, settings: Settings) -> dict[str, Row]:
    shapes = [shape for shape, _ in workloads.shapes(name, settings.tiny)]
    elements = sum(map(math.prod, shapes))
    with torch.device(settings.device):
        source, target = torch.randn(elements), torch.empty(elements)
        scaled, copies = ([torch.randn(shape, dtype=torch.float16) for shape in shapes] for _ in range(2))
        grads, weights, means, variances = ([torch.rand(shape) for shape in shapes] for _ in range(4))
        steps, scale = [torch.ones(()) for _ in shapes], torch.tensor(1024.0)
        flag = torch.zeros((), dtype=torch.int32)
    adam = kernels.AdamSettings(lr=1e-4, fade1=0.1, fade2=0.001, eps=1e-8, decay=0.01, decoupled=True)
    copy = partial(target.copy_, source)
    unscale = partial(kernels.unscale, scaled, None, grads, scale, flag)
    runs = {  # the bytes read and written for each element, and the call
        "device copy": (4 + 4, copy),
        "unscale": (2 + 4, unscale),
        "unscale with norms": (2 + 4, partial(unscale, norms=True)),
        "Adam": (4 * 4 + 3 * 4 + 2, partial(kernels.adam, grads, weights, means, variances, copies, steps, adam, flag)),
    }

    def sampler(size: int, run: Callable[[], object]) -> Callable[[], float]:
        return lambda: size * elements / 1e6 / device_time(run, copy, settings.device)

    row = interleave({title: partial(sampler, *run) for title, run in runs.items()}, 2, settings.repeats or 15)
    if flag.item():
        raise RuntimeError("The overflow flag was set, so the Adam kernel skipped its work.")
    return {workloads.TITLES[name]: row}
