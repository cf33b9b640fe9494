"""The runs of one check: the user's command, at some level, with some orders for the probe."""

from __future__ import annotations

import argparse
import copy
import functools
import itertools
import os
import shlex
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

import shim
from shim import launch
from shim.check import processes
from shim.check.checkpoints import Checkpoints
from shim.check.processes import Run
from shim.check.trace import Orders
from shim.launch import flags


@dataclass(frozen=True)
class Variant:
    """One way to run the script."""

    level: str | None = None  #: None for its own
    keep: tuple[str, ...] = ()  #: patterns for --keep-float32, beside the user's
    fast: bool = False


FLOAT32 = Variant("O0")


class Runner:
    def __init__(self, options: argparse.Namespace, folder: Path, say: Callable[[str], None]) -> None:
        self._options, self._folder, self._say = options, folder, say
        self._orders = Orders(options.steps, options.seed, checker=os.getpid(), began=folder.stat().st_mtime)
        self.checkpoints = Checkpoints()
        self.is_repeatable = False  #: known to be
        self._numbers = itertools.count(1)
        self._nudged: dict[tuple[float, int], Run] = {}
        self._watched: dict[tuple[Variant, tuple[str, ...], int], Run] = {}

    def _options_for(self, variant: Variant) -> argparse.Namespace:
        options = copy.copy(self._options)
        options.fast = "1" if variant.fast else None
        options.keep_float32 = [*(options.keep_float32 or ()), *variant.keep]
        if variant.level:
            options.opt_level, options.bf16 = variant.level, None
        return options

    def command(self, variant: Variant) -> str:
        """What a user types to train so."""
        options, words = self._options_for(variant), ["python", "-m", "shim", "run"]
        for flag, value in flags.given(options).items():
            words += [flag] if "const" in flags.FLAGS[flag][1] else [flag, value]
        command = [word.replace("{run}", "0") for word in options.command]  # the check's own runs count from 1
        return shlex.join([*words, *(["-m"] if options.module else []), *command])

    def run(self, variant: Variant, purpose: str, **orders: Any) -> Run:
        number, options = next(self._numbers), self._options_for(variant)
        self._say(f"  run {number}: {purpose}")
        options.command = [word.replace("{run}", str(number)) for word in options.command]
        command, environment = launch.prepare(options)
        environment.setdefault("PYTHONHASHSEED", str(options.seed % 2**32))  # the order of sets
        environment["NVIDIA_TF32_OVERRIDE"] = "0"  # TF32 has no more digits than float16
        environment["PYTHONUNBUFFERED"] = "1"  # so that a traceback comes last
        # The probe starts before the script's folder is on the path, and shim may be a checkout in there.
        environment["PYTHONPATH"] += f"{os.pathsep}{Path(shim.__file__).parents[1]}"
        if not variant.fast:
            environment.pop("SHIM_FAST", None)
        given = replace(self._orders, folder=str(self._folder / str(number)), layers=not variant.fast, **orders)
        run = processes.run(command, environment, given, options.timeout)
        if self.checkpoints.after(run, number):
            return self.run(variant, f"{purpose}, now without the checkpoints of the check's own runs", **orders)
        return run

    @functools.cached_property
    def reference(self) -> Run:
        return self.run(FLOAT32, "float32", unscaled=True)

    @functools.cached_property
    def repeat(self) -> Run:
        return self.run(FLOAT32, "float32 again, to see that it repeats", unscaled=True)

    def nudged(self, half: torch.dtype, size: float = 1.0, seed: int = 0) -> Run:
        """Float32, from weights that are moved by up to `size` of the half dtype's rounding steps."""
        nudge = size * torch.finfo(half).eps
        if (nudge, seed) not in self._nudged:
            purpose = f"float32 with noise of {str(half).removeprefix('torch.')}'s size"
            self._nudged[nudge, seed] = self.run(FLOAT32, purpose, unscaled=True, nudge=nudge, nudge_seed=seed)
        return self._nudged[nudge, seed]

    def watched(self, variant: Variant, suspects: tuple[str, ...], steps: int, **orders: Any) -> Run:
        """A run that notes the lines which change these tensors."""
        if (key := (variant, suspects, steps)) not in self._watched:
            purpose = f"looking for the line that changes {suspects[0]}"
            self._watched[key] = self.run(
                replace(variant, fast=False), purpose, suspects=suspects, steps=steps, **orders
            )
        return self._watched[key]
