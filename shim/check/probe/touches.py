"""Which lines of the script change a suspect tensor, or its gradient. Only a run that looks for a fault's place asks.

Version counters miss `.data`, so this looks at the values after each line.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from shim.check.probe import census
from shim.check.probe.sketch import elements
from shim.check.trace import Change, Line, Touch
from shim.core.events import BackwardPass, Listener

_SAMPLES = 4096
_MOST_LINES = 200_000  # in a step. A loader in the main process may run millions.


def _sample(tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    flat = elements(tensor)
    return flat[:: len(flat) // _SAMPLES | 1].nan_to_num()


def _differ(one: Tensor | None, other: Tensor | None) -> bool:
    return one is not other if one is None or other is None else not one.equal(other)


class _Suspect:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = weakref.ref(tensor)  # so that a line which replaces it shows too
        self.value, self.grad = _sample(tensor), _sample(tensor.grad)
        self.phase: Change | None = None  #: what a change of its gradient is now. None before its optimizer's pass.
        self._had_backward = False
        if tensor.requires_grad:
            tensor.register_post_accumulate_grad_hook(lambda _: setattr(self, "_had_backward", True))

    def changes(self) -> list[Change]:
        """Since the last call."""
        tensor = self.tensor()
        value, grad = _sample(tensor), _sample(None if tensor is None else tensor.grad)
        found = [Change.VALUE] * _differ(value, self.value)
        if found and tensor is not None and not elements(tensor).isfinite().all():
            found.append(Change.NOT_FINITE)
        if self._had_backward:
            found += [Change.PLAIN_BACKWARD] * (self.phase is not Change.IN_BLOCK)
        elif self.phase and _differ(grad, self.grad):
            found.append(self.phase)
        self.value, self.grad, self._had_backward = value, grad, False
        return found


class Toucher(Listener):
    def __init__(self, names: Sequence[str], look: Callable[[], census.Census], write: Callable[[str, object], None]):
        self._names, self._look, self._write = names, look, write
        self._suspects: dict[str, _Suspect] = {}
        self._seen: set[Touch] = set()
        self._line: Line | None = None  #: that is running. None if what changes now is shim's work.
        self._lines = 0
        self._in_step = False
        self._tracer = torch.compiler.disable(self._trace)

    def _trace(self, frame: FrameType, event: str, _: Any) -> Any:
        if event == "call":
            return self._tracer if self._lines < _MOST_LINES and census.is_scripts(frame) else None
        self._lines += 1
        self._blame()
        if not self._in_step:
            self._line = census.current_line(frame.f_back if event == "return" else frame)
        return self._tracer

    def _blame(self) -> None:
        for name, suspect in self._suspects.items():
            for change in suspect.changes():
                if self._line and (touch := Touch(name, change, self._line)) not in self._seen:
                    self._seen.add(touch)
                    self._write("touches", touch)

    def _enter(self, phase: Change | None, records: Sequence[Any], others_too: bool = False) -> None:
        self._blame()
        self._line = None
        for suspect in self._suspects.values():
            if others_too or any(id(suspect.tensor()) in map(id, record.table.trained) for record in records):
                suspect.phase = phase

    def pass_began(self, backward: BackwardPass) -> None:
        self._enter(Change.IN_BLOCK, (), others_too=True)

    def backward_done(self, backward: BackwardPass) -> None:
        self._enter(Change.IN_BLOCK, ())

    def pass_ended(self, backward: BackwardPass) -> None:
        self._enter(None, (), others_too=True)
        self._enter(Change.AFTER_BLOCK, backward.records)

    def before_step(self, record: Any) -> None:
        self._line, self._in_step = None, True

    def after_step(self, record: Any) -> None:
        self._enter(None, [record])
        self._in_step, self._lines = False, 0
        tensors = self._look().tensors
        for name in self._names:
            if name in tensors and not (name in self._suspects and self._suspects[name].tensor() is not None):
                self._suspects[name] = _Suspect(tensors[name].tensor)
        sys.settrace(self._tracer)
        for frame in census.frames():
            frame.f_trace = self._tracer
