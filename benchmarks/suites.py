"""The measurements of training steps. Each takes a workload's name and gives rows of results by title."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from . import no_extension, workloads
from .contenders import CONTENDERS, KEPT_PARTS, Contender
from .measure import Row, interleave, now, recording_failure, release, summary
from .workloads import MAX_NORM, TITLES, Workload

PEERS = ("torch.amp stock", "torch.amp fused")
UNEDITED = ("shim O1", "shim O2")
OWN_CLIP = ("shim O2, own clip", "shim O2, own clip, Fused*")
FOREACH_CLIP = ("shim O1, foreach clip", "shim O2, foreach clip")
WHOLE_STEP = ("float32", *PEERS, "torch.amp fused, one thread", *UNEDITED)
ACCUMULATING = ", two passes"


@dataclass(frozen=True)
class Settings:
    device: str
    tiny: bool
    repeats: int | None  #: None leaves it to the suite


def check(contender: Contender) -> None:
    if contender.skipped():
        raise RuntimeError("A step overflowed and was skipped, so the figure would not be that of a real step.")


def time_span(contender: Contender) -> float:
    device, start = contender.workload.device, []
    contender.after_backward = lambda: start.append(now(device))
    with contender.running():
        norm = contender.step()
        elapsed = now(device) - start[0]
    if not 9 * MAX_NORM < norm < 11 * MAX_NORM:
        raise RuntimeError(f"The gradients' norm is {norm}, where the workload has {10 * MAX_NORM}.")
    return elapsed


def time_steps(contender: Contender, steps: int) -> float:
    """Several steps between two waits, so that the host may run ahead of the GPU as it does in training."""
    with contender.running():
        start = now(contender.workload.device)
        for _ in range(steps):
            contender.step()
        return (now(contender.workload.device) - start) / steps


def race(
    workload: Workload, names: tuple[str, ...], timer: Callable[[Contender], float], warmup: int, repeats: int
) -> dict[str, Row]:
    def sample(contender: Contender) -> float:
        elapsed = timer(contender)
        check(contender)
        return elapsed

    def setup(name: str) -> Callable[[], float]:
        return partial(sample, CONTENDERS[name](workload))

    return {TITLES[workload.name]: interleave({name: partial(setup, name) for name in names}, warmup, repeats)}


def span(name: str, settings: Settings) -> dict[str, Row]:
    names = (*PEERS, *UNEDITED, *OWN_CLIP, *FOREACH_CLIP)
    repeats = settings.repeats or {"tensors": 5, "darts": 21, "elements": 21}.get(name, 41)
    return race(workloads.stand_in(name, settings.device, settings.tiny), names, time_span, 2, repeats)


def step(name: str, settings: Settings, names: tuple[str, ...] = WHOLE_STEP) -> dict[str, Row]:
    steps, warmup, repeats = (1, 2, 15) if name == "darts" or settings.tiny else (5, 1, 11)
    workload, timer = workloads.whole(name, settings.device, settings.tiny), partial(time_steps, steps=steps)
    return race(workload, names, timer, warmup, settings.repeats or repeats)


def plain(name: str, settings: Settings) -> dict[str, Row]:
    more_samples = replace(settings, repeats=settings.repeats or 21)  # the differences are small beside the noise
    return no_extension.call(step, name, more_samples, ("torch.amp stock", "torch.amp stock, one thread", *UNEDITED))


def kept(name: str, settings: Settings) -> dict[str, Row]:
    return step(name, settings, tuple(level + part for level in UNEDITED for part in ("", *KEPT_PARTS)))


def captured(name: str, settings: Settings) -> dict[str, Row]:
    names = ("torch.amp fused", "shim O2, captured", "torch.amp fused, captured")
    workload = workloads.whole(name, settings.device, settings.tiny)
    return race(workload, names, partial(time_steps, steps=1), 2, settings.repeats or 9)


def peaks(name: str, workload: Workload) -> list[float]:
    """The most MiB that a contender holds in a step of one pass and in a step of two. The CPU keeps no count: NaN."""
    counted = workload.device == "cuda"
    release(workload.device)
    others = torch.cuda.memory_allocated() if counted else 0
    contender, found = CONTENDERS[name](workload), []
    with contender.running():
        contender.step()  # makes the optimizer's state
        for contender.passes in (1, 2):
            if counted:
                torch.cuda.reset_peak_memory_stats()
            contender.step()
            found.append((torch.cuda.max_memory_allocated() - others) / 2**20 if counted else torch.nan)
    check(contender)
    return found


def memory(name: str, settings: Settings) -> dict[str, Row]:
    workload = workloads.whole(name, settings.device, settings.tiny)
    single: Row = {}
    double: Row = {}
    for contender in ("float32", "torch.amp fused", *UNEDITED):
        with recording_failure(single, contender):
            single[contender], double[contender] = (summary([peak]) for peak in peaks(contender, workload))
        double.setdefault(contender, single[contender])
    return {TITLES[name]: single, TITLES[name] + ACCUMULATING: double}
