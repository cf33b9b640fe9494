"""Where one of shim's steps spends its time: the top kernels on the device, and the top functions on the host."""

from __future__ import annotations

import cProfile
import io
import pstats
from collections.abc import Callable, Iterator

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from . import workloads
from .contenders import CONTENDERS, Contender, nothing
from .measure import now
from .suites import UNEDITED, Settings, check

TOP = 12


def profiled_step(contender: Contender, start: Callable[[], object], stop: Callable[[], object]) -> None:
    """A whole step of a real model, or a stand-in's from the end of backward."""

    def begin() -> None:
        now(contender.workload.device)
        start()

    if contender.workload.batch:
        begin()
    else:
        contender.after_backward = begin
    try:
        contender.step()
        now(contender.workload.device)
    finally:
        contender.after_backward = nothing
        stop()


def top_kernels(contender: Contender) -> Iterator[str]:
    """The costliest kernels and all of shim's. Without a GPU, operators stand in for kernels."""
    on_gpu = contender.workload.device == "cuda"
    profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True)
    profiled_step(contender, profiler.start, profiler.stop)
    costs = [
        ((event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3, event.count, event.key)
        for event in profiler.key_averages()
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU)
    ]
    costs = sorted((cost for cost in costs if cost[0] > 0), reverse=True)
    yield f"{sum(cost[0] for cost in costs):9.3f} ms {sum(cost[1] for cost in costs):6} x  all kernels"
    for rank, (milliseconds, calls, name) in enumerate(costs):
        if rank < TOP or "shim::" in name:
            yield f"{milliseconds:9.3f} ms {calls:6} x  {name[:150]}"


def top_functions(contender: Contender) -> Iterator[str]:
    profiler = cProfile.Profile()
    profiled_step(contender, profiler.enable, profiler.disable)
    stats = pstats.Stats(profiler, stream=io.StringIO()).strip_dirs()
    yield f"{1e3 * stats.total_tt:9.3f} ms {stats.total_calls:6} x  all host functions, slowed by the profiler"
    costs = [(own, calls, where) for where, (_, calls, own, _, _) in stats.stats.items()]
    for own, calls, where in sorted(costs, reverse=True)[:TOP]:
        yield f"{1e3 * own:9.3f} ms {calls:6} x  {pstats.func_std_string(where)}"


def profiles(name: str, settings: Settings, whole: bool) -> str:
    workload = (workloads.whole if whole else workloads.stand_in)(name, settings.device, settings.tiny)
    extent, lines = "whole step" if whole else "end of backward to end of step", []
    for title in UNEDITED if whole else (*UNEDITED, "shim O2, own clip"):
        contender = CONTENDERS[title](workload)
        with contender.running():
            for _ in range(4):  # steps 1, 2 and 4 also audit the half gradients, which is no usual cost
                contender.step()
            lines += [f"== {workloads.TITLES[name]}, {title}, {extent}", *top_kernels(contender), ""]
            lines += [*top_functions(contender), ""]
        check(contender)
    return "\n".join(lines)
