"""The training steps that are compared. Each zeroes, runs forward and backward, clips and steps."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

import shim as amp
from shim.core import casts

from .workloads import MAX_NORM, Workload, loss_of

SCALE = 128.0  # dynamic scaling starts here, low enough that no step overflows: a skipped step would look fast
SGD_OPTIONS = {"lr": 0.01, "momentum": 0.9, "weight_decay": 1e-4}
ADAM_OPTIONS = {"lr": 1e-4, "weight_decay": 0.01}
#: `keep_float32` patterns for BERT, by the end of a contender's name.
KEPT_PARTS = {", classifier kept": ("head",), ", layer norms kept": ("encoder.0", "*_norm")}
WARMUP = 2  # eager calls before a capture


def nothing() -> None:
    pass


class Contender:
    """Float32 with a stock optimizer and PyTorch's default use of TF32, and the frame for the others."""

    def __init__(self, workload: Workload, **optimizer_options: bool) -> None:
        self.workload = workload
        self.model, self.parameters = workload.build()
        sgd, adam = self.optimizer_classes()
        kind, options = (adam, ADAM_OPTIONS) if workload.uses_adam else (sgd, SGD_OPTIONS)
        self.optimizer = kind(self.parameters, **options, **optimizer_options)
        self.passes = 1  #: backward passes that a step accumulates
        self.after_backward: Callable[[], object] = nothing  #: called once the gradients exist, before any unscaling
        self.step: Callable[[], object] = partial(self.train, *workload.batch)

    def optimizer_classes(self) -> tuple[type[torch.optim.Optimizer], type[torch.optim.Optimizer]]:
        return torch.optim.SGD, torch.optim.AdamW

    def train(self, *batch: Tensor) -> Tensor:
        self.optimizer.zero_grad()
        for _ in range(self.passes):
            self.backward(batch)
        return self.update()

    def backward(self, batch: tuple[Tensor, ...]) -> None:
        loss_of(self.model, batch).backward()
        self.after_backward()

    def update(self) -> Tensor:
        """Clips and steps. Returns the gradients' norm."""
        norm = clip_grad_norm_(self.parameters, MAX_NORM)
        self.optimizer.step()
        return norm

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Steps are taken inside this, and no process-wide state outlasts it."""
        return contextlib.nullcontext()

    def skipped(self) -> bool:
        return False


class TorchAmp(Contender):
    def __init__(self, workload: Workload, fused: bool = False, captured: bool = False) -> None:
        super().__init__(workload, **({"fused": True} if fused else {}))
        self.scaler = torch.amp.GradScaler(workload.device, SCALE, growth_interval=10**9)
        if captured and workload.device == "cuda":
            self.step = graph_of(self.step).replay

    def backward(self, batch: tuple[Tensor, ...]) -> None:
        with torch.autocast(self.workload.device, torch.float16):
            loss = loss_of(self.model, batch)
        self.scaler.scale(loss).backward()
        self.after_backward()

    def update(self) -> Tensor:
        self.scaler.unscale_(self.optimizer)
        norm = clip_grad_norm_(self.parameters, MAX_NORM)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return norm

    def skipped(self) -> bool:
        return self.scaler.get_scale() < SCALE


class OneThread(TorchAmp):
    """With backward on the caller's thread, where shim keeps it."""

    def running(self) -> contextlib.AbstractContextManager[object]:
        return torch.autograd.set_multithreading_enabled(False)


def graph_of(step: Callable[[], object]) -> torch.cuda.CUDAGraph:
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARMUP):
            step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph


class Shim(Contender):
    """With the defaults, an unedited Apex script: a stock optimizer and torch's clipping on `master_params`.

    Our kernels then do the clipping too. `foreach` leaves it to torch's own code.
    """

    serial = itertools.count(1)

    def __init__(
        self,
        workload: Workload,
        level: str,
        own_clip: bool = False,
        fused: bool = False,
        captured: bool = False,
        foreach: bool | None = None,
        keep: tuple[str, ...] = (),
    ) -> None:
        self.level, self.own_clip, self.fused, self.foreach = level, own_clip, fused, foreach
        super().__init__(workload)
        if keep:
            amp.keep_float32(self.model, *keep)
        floor = 1 / next(self.serial)  # optimizers with equal scale settings would share one scaler
        amp.initialize(
            self.model, self.optimizer, opt_level=level, verbosity=0, min_loss_scale=floor, max_loss_scale=SCALE
        )
        casts_off()
        if captured:
            self.step = partial(amp.capture(self.train, WARMUP, enabled=workload.device == "cuda"), *workload.batch)
            with self.running():
                for _ in range(WARMUP + 1):
                    self.step()

    def optimizer_classes(self) -> tuple[type[torch.optim.Optimizer], type[torch.optim.Optimizer]]:
        return (amp.optimizers.FusedSGD, amp.optimizers.FusedAdam) if self.fused else super().optimizer_classes()

    def backward(self, batch: tuple[Tensor, ...]) -> None:
        with amp.scale_loss(loss_of(self.model, batch), self.optimizer) as scaled_loss:
            scaled_loss.backward()
            self.after_backward()

    def update(self) -> Tensor:
        if self.own_clip:
            norm = amp.clip_grad_norm_(self.optimizer, MAX_NORM)
        else:
            norm = clip_grad_norm_(amp.master_params(self.optimizer), MAX_NORM, foreach=self.foreach)
        self.optimizer.step()
        return norm

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        if self.level == "O1":
            amp.init()
        try:
            yield
        finally:
            casts_off()

    def skipped(self) -> bool:
        return amp.status(self.optimizer).steps_skipped > 0


def casts_off() -> None:
    casts.disable()


CONTENDERS: dict[str, Callable[[Workload], Contender]] = {
    "float32": Contender,
    "torch.amp stock": TorchAmp,
    "torch.amp fused": partial(TorchAmp, fused=True),
    "torch.amp stock, one thread": OneThread,
    "torch.amp fused, one thread": partial(OneThread, fused=True),
    "torch.amp fused, captured": partial(TorchAmp, fused=True, captured=True),
    "shim O1": partial(Shim, level="O1"),
    "shim O2": partial(Shim, level="O2"),
    "shim O1, foreach clip": partial(Shim, level="O1", foreach=True),
    "shim O2, foreach clip": partial(Shim, level="O2", foreach=True),
    "shim O2, own clip": partial(Shim, level="O2", own_clip=True),
    "shim O2, own clip, Fused*": partial(Shim, level="O2", own_clip=True, fused=True),
    "shim O2, captured": partial(Shim, level="O2", own_clip=True, captured=True),
    **{
        f"shim {level}{part}": partial(Shim, level=level, keep=patterns)
        for level in ("O1", "O2")
        for part, patterns in KEPT_PARTS.items()
    },
}
