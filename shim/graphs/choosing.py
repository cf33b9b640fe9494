"""The ways to run a program, and the contest between them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from shim.graphs import attention, deadline, gpu, rewrites
from shim.graphs.capture import Function, Usage
from shim.graphs.program import Program, Unfit
from shim.graphs.report import Report, first_line
from shim.graphs.trial import Trial, copies_of
from shim.torch_private import compiler

MARGIN = 1.03  #: a candidate must be this much faster than an earlier one
LONGEST_COMPILE = 300.0  # seconds
_HORIZON = 100_000  # calls, within which a compile must pay
_LIKELY_GAIN = 0.25  # of the time that is left after capturing


@dataclass(frozen=True)
class Way:
    """One way to run a program. With nothing set it is eager."""

    captured: bool = False
    channels_last: bool = False
    inductor: bool = False
    fused_attention: bool = False

    def __str__(self) -> str:
        engines = {(True, True): "Inductor with CUDA graphs", (True, False): "Inductor", (False, True): "CUDA graphs"}
        parts = [engines.get((self.inductor, self.captured), "")]
        parts += ["channels-last"] * self.channels_last + ["fused attention"] * self.fused_attention
        return ", ".join(filter(None, parts)) or "eager"


@dataclass(frozen=True)
class Choice:
    way: Way
    function: Function  #: of the program's inputs, to its outputs on the device
    seconds: float  #: for a forward and a backward
    eager_seconds: float


class Contest:
    """Tries ways on one batch. `best` is the fastest that agreed with eager, and `refusals` says why others failed."""

    def __init__(self, program: Program, trial: Trial, report: Report, best: Choice | None) -> None:
        self.program, self.trial, self.report = program, trial, report
        eager_seconds = 0.0 if best else trial.eager_seconds()
        self.best = best or Choice(Way(), program.on_device, eager_seconds, eager_seconds)
        self.refusals: list[str] = []
        self.is_conclusive = True  #: False after a failure that may not come again, such as a lack of memory
        self.was_disturbed = False  #: other work shared the GPU, so a slower way may have looked best

    def try_direct(self) -> None:
        """The ways that need no compiler, and are ready in seconds."""
        self.attempt(Way(captured=True))
        way = Way(captured=not self.refusals)
        if rewrites.has_convolutions(self.program.on_device):
            self.attempt(replace(way, channels_last=True))
        if not self.program.varying and attention.found_in(self.program.on_device):  # cuDNN takes seconds a shape
            self.attempt(replace(way, channels_last=self.best.way.channels_last, fused_attention=True))

    def attempt(self, way: Way, limit: float = LONGEST_COMPILE) -> None:
        try:
            with self.report.stage(f"trying {way}"):
                deadline.run_within(limit, lambda: self._build_and_enter(way))
        except deadline.OutOfTime:
            self.refusals.append(f"{way} was stopped after {limit:.0f} s, when it could no longer pay")
        except Exception as error:
            self.report.detail(f"{way} failed")
            self.is_conclusive &= isinstance(error, Unfit)
            self.refusals.append(f"{way} failed: {explain(error)}")
        self.program.gpu.release_unused_memory()

    def _build_and_enter(self, way: Way) -> None:
        function = self._build(way)
        try:
            self._enter(way, function)
        except Exception:
            if not way.inductor:
                raise
            self.report.detail(f"{way} failed")  # it may still serve without a graph
            self._enter(replace(way, captured=False), function)

    def _build(self, way: Way) -> Function:
        module = attention.fused(self.program.on_device) if way.fused_attention else self.program.on_device
        module = rewrites.with_flat_dropout(module) if way.inductor else module
        module = rewrites.channels_last(module) if way.channels_last else module
        if way.inductor:
            return _compiled(self.program, module, self.trial.args, self.trial.usage)
        return rewrites.with_kept_uploads(rewrites.with_real_checkpoints(module))

    @functools.cached_property
    def _fused_trial(self) -> Trial:
        """The kernel draws masks of its own. So it is checked with them off, and is then the reference itself."""
        module = self.program.on_device
        plain = attention.without_dropout(module)
        self.trial.against(rewrites.with_real_checkpoints(plain)).check(
            rewrites.with_real_checkpoints(attention.fused(plain))
        )
        return self.trial.against(rewrites.with_real_checkpoints(attention.fused(module)))

    def _seconds(self, way: Way, function: Function) -> float:
        trial = self._fused_trial if way.fused_attention else self.trial
        seconds = (trial.captured_seconds if way.captured else trial.uncaptured_seconds)(function)
        self.was_disturbed |= self.program.gpu.is_busy()
        self.report.detail(f"{way}: {seconds * 1e3:.2f} ms, eager: {self.best.eager_seconds * 1e3:.2f} ms")
        return seconds

    def _enter(self, way: Way, function: Function) -> None:
        seconds, best = self._seconds(way, function), self.best
        to_beat = best.seconds
        if way.inductor and best.way != Way() and seconds * MARGIN >= to_beat:  # other work may have come since
            self.program.gpu.release_unused_memory()
            to_beat = self._seconds(best.way, best.function)
        if seconds * MARGIN < to_beat:
            self.best = Choice(way, function, min(seconds, best.seconds * seconds / to_beat), best.eager_seconds)


def explain(error: Exception) -> str:
    if isinstance(error, torch.cuda.OutOfMemoryError):
        return "the GPU ran out of memory"
    return str(error) if isinstance(error, Unfit) else first_line(getattr(error, "inner_exception", error))


def compile_limit(program: Program, best: Choice) -> float:
    """The seconds after which Inductor could not pay even by halving a pass. 0 if it is not likely to pay at all."""
    expected = 25 + 0.1 * program.size
    is_likely = expected < min(best.seconds * _LIKELY_GAIN * _HORIZON, LONGEST_COMPILE)
    return min(best.seconds / 2 * _HORIZON, LONGEST_COMPILE) if is_likely else 0


def _compiled(program: Program, module: torch.fx.GraphModule, args: Sequence[Any], usage: Usage) -> Function:
    """Inductor's backward wants a gradient for every output, so those that get none are cut off."""
    numbers = {i: args[i] for i in sorted({*range(len(args))} - {*program.tensors})}
    unused = [i for i in range(len(program.widened)) if i not in usage.outputs]
    dense = copies_of(program, args)
    module = rewrites.specialized(module, numbers, unused)
    with gpu.no_collection():
        compiled = compiler.inductor(module, [dense[i] for i in program.tensors], usage.retains)
    gapped = {i for i in program.tensors if dense[i].stride() != args[i].stride()}  # such as a slice of a batch
    return lambda *args: compiled(*[args[i].clone() if i in gapped else args[i] for i in program.tensors])
