"""What the check tells a run, and what the run writes down. Tensors travel as sketches: see probe/sketch.py."""

from __future__ import annotations

import contextlib
import enum
import math
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

VARIABLE = "SHIM_CHECK"  #: holds the `Orders`, as JSON
#: The files of a run's folder. Each process has its own, named after its id.
TRACE, NOTES, DONE, GROUP = ".trace", ".notes", ".done", ".group"


@dataclass(frozen=True)
class Orders:
    steps: int
    seed: int
    folder: str = ""  #: this run's. Its parent is the whole check's.
    checker: int = 0  #: the id of the process that waits for the run
    began: float = 0.0  #: when the check did. A newer file may be an earlier run's.
    unscaled: bool = False  #: hold the loss scale at 1, whatever the script asks for
    first_scales: list[float] = field(default_factory=list)  #: by loss id: where a dynamic scale starts
    nudge: float = 0.0  #: move each weight by up to this share of itself, before the first forward pass
    nudge_seed: int = 0
    inject: bool = False  #: after the steps, make one pass of each optimizer overflow, and go on a little
    layers: bool = True  #: watch each module's first call
    suspects: tuple[str, ...] = ()  #: tensors, of which the lines that change them are wanted


class Line(NamedTuple):
    file: str
    number: int


class Error(NamedTuple):
    """An exception that ended a process."""

    time: float
    message: str
    line: Line | None
    hint: str | None  #: for the known errors of old scripts


class Change(enum.Enum):
    VALUE = enum.auto()  #: outside `step`
    NOT_FINITE = enum.auto()  #: the same, where it leaves a value that is not finite
    IN_BLOCK = enum.auto()  #: of the gradient, inside `scale_loss`, and not by a backward pass
    AFTER_BLOCK = enum.auto()  #: the same, between the block and `step`
    PLAIN_BACKWARD = enum.auto()  #: a backward pass outside `scale_loss`


class Touch(NamedTuple):
    name: str
    change: Change
    line: Line


class Table(NamedTuple):
    """One row for each name."""

    names: tuple[str, ...]
    rows: Tensor


@dataclass
class Pass:
    """One `scale_loss` block, or one call of `amp.grad`."""

    loss: float
    scale: float
    norm: float  #: of its gradients as the block left them, over the scale
    line: Line | None


class Perturbation(NamedTuple):
    """A move of the weights between two forward passes of one step, as for a finite difference."""

    size: float = math.inf  #: as a share of the weights. Infinite if they have not moved.
    is_float32: bool = False  #: the forward pass that saw it ran with no half precision


@dataclass
class Step:
    """One call of an optimizer's `step`, or, late in a long check, the sum of several."""

    optimizer: str
    number: int  #: of this optimizer's calls, from 1
    clock: int  #: of all optimizers' calls, from 0
    names: tuple[str, ...]  #: of the weights, in the order of the rows below
    sizes: Tensor  #: their numbers of elements
    weight_norms: Tensor
    edit: Tensor  #: how the weights that are not frozen changed between the last step and this one
    gradient: Tensor
    update: Tensor
    largest: Tensor  #: each weight's largest gradient in any pass, unscaled
    largest_scaled: Tensor
    zeros: Tensor  #: the share of each gradient that its first pass left at zero
    passes: list[Pass]
    scales: list[float]  #: by loss id, afterwards
    skipped: bool
    overflowed: bool  #: under a dynamic scale, since any optimizer's last step
    late: bool  #: after the steps to compare, when an overflow is injected
    seconds: float  #: since this optimizer's last step, without the probe's share
    perturbation: Perturbation  #: only the first steps have one
    memory: int  #: the peak so far, in bytes
    line: Line | None


class Kept(NamedTuple):
    """About a tensor that no optimizer owns."""

    owner: str  #: names the tensors that are judged together, such as one EMA copy's
    size: int
    is_half: bool
    is_vital: bool  #: a part of a model, a copy of one, or trained by hand, and so no log


@dataclass
class State:
    """What no optimizer owns, just before a step."""

    clock: int
    values: Table
    kept: dict[str, Kept]


class Layer(NamedTuple):
    """A module's first call."""

    input: Tensor | None
    output: Tensor
    largest: float  #: infinite if the output is not finite


@dataclass
class Start:
    """Written at the first step."""

    half: torch.dtype | None  #: None at O0
    dynamic: bool
    casts_model: bool
    has_masters: bool
    models: list[str]  #: what the script calls the initialized models
    weights: Tensor  #: one sketch of them all
    generators: int  #: a checksum of their states
    layers: dict[str, Layer]  #: in the order in which they returned
    sources: list[str]  #: the script's own files


@dataclass
class Trace:
    """One process that trains."""

    process: str = ""
    level: str = ""  #: empty if it never called `initialize`
    injected: bool = False
    start: Start | None = None
    steps: list[Step] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    touches: list[Touch] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)  #: shim's
    optimizers: int = 0  #: how many were initialized


@dataclass
class Notes:
    """From any process of a run, launchers and workers too."""

    errors: list[Error] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)  #: files that it read, and that an earlier run wrote
    made: list[str] = field(default_factory=list)  #: files and folders that it added after its first step


def read(path: Path, record: Trace | Notes) -> None:
    """Fill `record` from a file. That is a series of pickles, so that a crash loses nothing."""
    with path.open("rb") as file, contextlib.suppress(EOFError, pickle.UnpicklingError):  # if killed while it wrote
        while True:
            name, value = pickle.load(file)
            if isinstance(series := getattr(record, name), list):
                series.append(value)
            else:
                setattr(record, name, value)


def write(path: Path, name: str, value: object) -> None:
    """Set a field of the record in this file, or add to it if it is a list."""
    with path.open("ab") as file:
        pickle.dump((name, value), file)
