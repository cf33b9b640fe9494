"""The backward pass: where gradients stop being finite, and where they vanish.

The hooks sit on autograd's nodes, not on modules or tensors. So they see every operation, in-place ones too.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shim.diagnosis.findings import Cure, Report
from shim.diagnosis.values import span

FAINT = 2.0**-17  # 128 times the smallest float16: below it, not even the largest element keeps 8 bits
PATIENCE = 10  # passes in which a layer's gradient may be all zero, as it is behind a weight that starts at zero
_clock = itertools.count()


@dataclass
class Call:
    """One call of a module."""

    module: str
    trains: bool  #: it has parameters of its own that need gradients
    measured: bool = False


class Burst(NamedTuple):
    """The first gradient of a pass that is not finite."""

    time: int
    module: str
    operation: str | None  #: that made it; None if it reached the module that way
    float16: bool


class BackwardWatch:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._key = object()  # marks the nodes that are accounted for
        self._zero_runs: dict[str, int] = {}
        self.on = True
        self.restart()

    def restart(self) -> None:
        self.reached = False
        self.burst: Burst | None = None
        self._peaks: dict[str, float] = {}
        self._faint = False

    def claim(self, tensors: list[Tensor], call: Call | None) -> None:
        """Watch the operations behind `tensors` that no call has claimed. Without a call, they are not the model's."""
        nodes: list[Any] = [tensor.grad_fn for tensor in tensors]
        while nodes:
            node = nodes.pop()
            if node is None or not node.next_functions or self._key in node.metadata:
                continue
            node.metadata[self._key] = True
            if call is not None:
                node.register_hook(functools.partial(self._after, call, node.name()))
                nodes += [earlier for earlier, _ in node.next_functions]

    def _after(self, call: Call, operation: str, made: tuple[Any, ...], received: tuple[Any, ...]) -> None:
        if not self.on or self.burst is not None:
            return
        self.reached = True
        incoming = span(received)
        if not incoming.finite or not span(made).finite:
            bad = next(grad for grad in (*received, *made) if not span([grad]).finite)
            maker = operation if incoming.finite else None
            self.burst = Burst(next(_clock), call.module, maker, bad.dtype == torch.float16)
            return
        self._faint |= 0 < incoming.peak < FAINT
        if call.trains and not call.measured and any(g is not None and g.dtype == torch.float16 for g in received):
            call.measured = True
            self._peaks[call.module] = max(incoming.peak, self._peaks.get(call.module, 0.0))

    def report_burst(self, scale: float) -> None:
        assert self.burst is not None
        _, module, operation, float16 = self.burst
        title = self._report.title(module)
        where = f"in {operation} of {title}" if operation else f"on its way into {title}"
        if float16 and scale > 1:
            self._report.add(
                "scale",
                [module],
                f"The loss is finite, but at loss scale {scale:g} a float16 gradient overflows {where}. A dynamic "
                "scale comes down by itself, which is normal unless it gets to 1. A static one needs lowering.",
            )
            return
        remedy = (
            "A lower scale is no cure: look for a steep point there, such as sqrt, log or a division near 0."
            if operation
            else "It comes from the loss function's backward, or from whatever else uses this output."
        )
        self._report.add(
            "gradient",
            [module],
            f"The loss is finite, but at loss scale {scale:g} the gradient stops being finite {where}. {remedy}",
            Cure((module or "*",), is_tried=False) if float16 else None,
        )

    def report_underflow(self, scale: float) -> None:
        lost = []
        for module, peak in self._peaks.items():
            self._zero_runs[module] = 0 if peak else self._zero_runs.get(module, 0) + 1
            if peak < FAINT and (self._faint or self._zero_runs[module] >= PATIENCE):
                lost.append(module)
        if lost:
            self._report.add(
                "underflow",
                lost,
                f"At loss scale {scale:g}, the float16 gradients that reach {self._report.titles(lost)} are at most "
                f"{max(self._peaks[module] for module in lost):.2g}, and so lose most or all of their digits. Use a "
                "higher or a dynamic loss scale, or bfloat16 (O4, O5).",
            )
