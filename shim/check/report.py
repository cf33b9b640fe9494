"""The result of a check. These records are also the layout of its JSON."""

from __future__ import annotations

import json
import math
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

SAFE, FAULT, UNCHECKED = 0, 1, 2


@dataclass
class Figures:
    """Agreement with float32."""

    cosine: float
    norm_ratio: float
    noise_cosine: float  #: the lowest of the float32 runs with nudged weights


@dataclass
class Fault:
    kind: str  #: state, edit, forward, loss, frozen, gradient, update, overflow or crash
    what: str
    cause: str
    remedy: str
    step: int | None = None
    optimizer: str | None = None
    names: list[str] = field(default_factory=list)  #: of the tensors, the worst first
    line: str | None = None  #: of the script, that looks to be at fault
    keep_float32: list[str] = field(default_factory=list)  #: patterns that may cure it


@dataclass
class WeightReport:
    name: str
    gradient: Figures
    update: Figures
    has_signal: bool  #: False if its gradient is only rounding error in float32 too
    headroom: float  #: how often its largest scaled gradient could double before it overflowed
    underflow: float  #: the share of its gradient that is zero, and is not in float32


@dataclass
class StepReport:
    step: int
    gradient: Figures
    update: Figures


@dataclass
class OptimizerReport:
    """`gradient`, `update` and `weights` are over the first three steps, or fewer if chaos sets in sooner."""

    name: str
    steps: int
    skipped: int
    scales: list[tuple[int, float]]  #: steps, and the lowest loss scale after each, as the script runs by itself
    gradient: Figures
    update: Figures
    history: list[StepReport]
    weights: list[WeightReport]  #: the worst first
    frozen_that_move: list[str]
    live_that_stay: list[str]
    first_steps: int = 1  #: how many of `history` those figures are over


@dataclass
class StateReport:
    """The movement of tensors that no optimizer owns."""

    name: str
    tensors: int
    is_half: bool
    movement: Figures


@dataclass
class Cost:
    seconds_per_step: float
    peak_memory: int  #: in bytes: on the GPU, else of the process


@dataclass
class LevelReport:
    name: str  #: the level, and any flags
    command: str  #: runs the script so
    decides: bool  #: whether a fault here is the check's. Otherwise it is an alternative that the check tried.
    faults: list[Fault]  #: the earliest first. Later ones may follow from it.
    optimizers: list[OptimizerReport] = field(default_factory=list)
    state: list[StateReport] = field(default_factory=list)
    activation_headroom: dict[str, float] = field(default_factory=dict)  #: by module, in doublings
    injected_overflow: str = "not tried"
    cost: Cost | None = None
    warnings: list[str] = field(default_factory=list)  #: that shim gave


@dataclass
class Report:
    """What `check` found. `str` of it is the text that the command prints."""

    command: str
    status: int  #: 0 for safe, 1 for a fault, 2 where it could not check
    verdict: str
    levels: list[LevelReport] = field(default_factory=list)
    float32: Cost | None = None
    fastest_safe_command: str | None = None
    notes: list[str] = field(default_factory=list)
    output: str = ""  #: the script's last lines, if it crashed

    @property
    def safe(self) -> bool:
        return self.status == SAFE

    def __str__(self) -> str:
        from shim.check import text

        return text.render(self)

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Write report.json and report.html.

        Args:
            folder: Made if need be.
        """
        from shim.check import page

        Path(folder).mkdir(parents=True, exist_ok=True)
        Path(folder, "report.json").write_text(json.dumps(_strict(asdict(self)), indent=1), encoding="utf-8")
        Path(folder, "report.html").write_text(page.render(self), encoding="utf-8", errors="backslashreplace")


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_strict, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
