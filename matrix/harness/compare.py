"""Runs a program on the oracle and on shim, and finds the first thing on which they disagree."""

import math
from collections.abc import Sequence
from operator import methodcaller

import torch

from matrix.harness.oracle import Near, Oracle
from matrix.harness.program import Setup
from matrix.harness.subject import Subject
from shim import kernels
from shim.core.loop import restore


class MismatchError(AssertionError):
    """shim ran, and gave another result than the oracle."""


def check(setup: Setup, calls: Sequence[methodcaller], backend: str) -> None:
    """The oracle finishes before shim starts, so that no cast or hook of shim's can touch it."""
    oracle = Oracle(setup)
    expected = [call(oracle) for call in calls]
    try:
        with kernels.use(backend):
            subject = Subject(setup)
            seen = [call(subject) for call in calls]
    finally:
        restore.reset()
    compare(calls, expected, seen)


def compare(calls: Sequence[methodcaller], expected: Sequence[dict], seen: Sequence[dict]) -> None:
    __tracebackhide__ = True
    for index, (wanted, found) in enumerate(zip(expected, seen, strict=True)):
        for label in {**wanted, **found}:
            want, got = wanted.get(label, "nothing"), found.get(label, "nothing")
            if isinstance(got, torch.Tensor):
                got = Near(got.flatten().tolist(), got.dtype, 0.0)
            if not agree(want, got):
                history = "\n".join(f"  {call}".replace("operator.methodcaller", "") for call in calls[: index + 1])
                raise MismatchError(f"{label}\n  oracle: {want}\n  shim:   {got}\nafter these calls:\n{history}")


def agree(want: object, got: object) -> bool:
    if not (isinstance(want, Near) and isinstance(got, Near)):
        return want == got
    if want.dtype != got.dtype or len(want.values) != len(got.values):
        return False
    return all(
        abs(a - b) <= want.tolerance * max(abs(a), 1) if math.isfinite(a) else not math.isfinite(b)
        for a, b in zip(want.values, got.values, strict=True)
    )
