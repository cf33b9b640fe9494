"""A whole check: which levels to try, which remedies, and the verdict."""

from __future__ import annotations

import argparse
import math
import os
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from shim import launch
from shim.check import options as check_options
from shim.check import summary
from shim.check.report import FAULT, SAFE, UNCHECKED, LevelReport, OptimizerReport, Report
from shim.check.runner import Runner, Variant
from shim.check.soundness import CannotCheck, require_repeatable, require_steps, starts_alike
from shim.check.text import listing
from shim.check.trial import Trial

_BFLOAT16_TWINS = {"O1": "O4", "O2": "O5", "O3": "O5"}
_SAFER_LEVELS = {"O2": "O1", "O3": "O2", "O5": "O4"}
_CLEARLY_FASTER = 0.9  # a smaller gain, over so few steps, may be chance


def _first_trial(runner: Runner, level: str | None) -> Trial:
    trial = Trial(runner, Variant(level))
    if not any(trace.level for trace in trial.natural.traces):
        require_steps(trial.natural, "")
    require_steps(runner.reference, " in float32")
    first = runner.reference.trainers[0].steps[0]
    if not (first.gradient.isfinite().all() and first.update.isfinite().all()):
        raise CannotCheck("The script's first step is not finite even in float32.")
    if runner.reference.notes.leftovers and not starts_alike(trial.natural, runner.reference):  # it filled a cache
        require_repeatable(runner)
        return Trial(runner, Variant(level))
    return trial


def _remedies(trial: Trial, report: LevelReport) -> Iterator[Variant]:
    if keep := report.faults[0].keep_float32:
        yield replace(trial.variant, keep=tuple(keep))
    if trial.level in _SAFER_LEVELS:
        yield Variant(_SAFER_LEVELS[trial.level])


def _try_levels(runner: Runner, levels: Sequence[str], fast: bool) -> list[LevelReport]:
    first = _first_trial(runner, levels[0] if levels else None)
    if not levels and first.level == "O0":  # which leaves nothing of its own to check
        first = Trial(runner, Variant("O1"))
    tried = [(first, first.judge(decides=True))]
    twins = [_BFLOAT16_TWINS[first.level]] if first.level in _BFLOAT16_TWINS else []
    for level in levels[1:] if levels else twins:
        trial = Trial(runner, Variant(level))
        tried.append((trial, trial.judge(decides=bool(levels))))

    for variant in _remedies(*tried[0]) if tried[0][1].faults else ():
        is_needed = variant.keep or all(report.faults for _, report in tried)
        if is_needed and variant not in [trial.variant for trial, _ in tried]:
            trial = Trial(runner, variant)
            tried.append((trial, trial.judge(decides=False)))
    for trial, report in list(tried) if fast else ():
        if not report.faults:
            faster = Trial(runner, replace(trial.variant, fast=True))
            tried.append((faster, faster.judge(report.decides)))
    return [report for _, report in tried]


def _is_blurred(optimizer: OptimizerReport) -> bool:
    return optimizer.gradient.noise_cosine < 0.9


def _fastest(levels: list[LevelReport]) -> LevelReport | None:
    """Nobody is sent to an alternative on the strength of a comparison that was mostly noise."""
    best, least = None, math.inf
    for level in levels:
        if level.faults or level.cost is None:
            continue
        is_proven = level.decides or not any(map(_is_blurred, level.optimizers))
        if best is None or (is_proven and level.cost.seconds_per_step < _CLEARLY_FASTER * least):
            best, least = level, level.cost.seconds_per_step
    return best


def _notes(runner: Runner, report: Report, fastest: LevelReport | None, steps: int) -> Iterator[str]:
    reference = runner.reference.trainers[0]
    if (most := max(step.number for step in reference.steps)) < steps and runner.reference.status == 0:
        yield f"The script ended after {most} of the {steps} steps."
    if reference.optimizers > 1 and len({step.optimizer for step in reference.steps}) == 1:
        yield "The script initialized more optimizers than took a step. Those are not checked: try more --steps."
    yield from filter(None, [runner.checkpoints.note])
    warnings = dict.fromkeys(warning for level in report.levels if level.decides for warning in level.warnings)
    yield from (f"shim warned: {warning}" for warning in warnings if "--opt-level" not in warning)  # our own flag
    for level in report.levels:
        if averages := [state.name for state in level.state if state.is_half and level.decides and not level.faults]:
            yield (
                f"{level.name} stores {listing(averages)} in half, which keeps up for now. If that is an average whose "
                "changes shrink later, as when its decay warms up, it will stall: keep it in float32."
            )
        for optimizer in level.optimizers:
            if _is_blurred(optimizer) and not level.faults:
                yield (
                    f"{level.name}, {optimizer.name}: these gradients are so sensitive that noise alone takes the "
                    f"cosine to {optimizer.gradient.noise_cosine:.2f}. A small error of direction would not show."
                )
    if fastest and fastest.cost and report.float32 and report.float32.seconds_per_step < fastest.cost.seconds_per_step:
        yield "On this machine float32 is faster than any of the safe levels."


def _verdict(levels: list[LevelReport]) -> tuple[int, str]:
    unsafe = [level.name for level in levels if level.faults and level.decides]
    safe = [level.name for level in levels if not level.faults]
    others = [level.name for level in levels if level.faults and not level.decides]
    if unsafe:
        return FAULT, f"Not safe at {', '.join(unsafe + others)}." + (f" Safe at {', '.join(safe)}." if safe else "")
    warning = f" Don't switch to {', '.join(others)} as the script stands." if others else ""
    return SAFE, f"Safe at {', '.join(safe)}: these steps agree with float32 as closely as rounding allows.{warning}"


def run_check(options: argparse.Namespace, say: Callable[[str], None]) -> Report:
    """`options` come from a parser that `options.add_arguments` has filled. Raises UsageError for a bad command."""
    if os.name != "posix":
        raise launch.UsageError("shim check stops its runs through process groups, so it needs Linux, macOS or WSL.")
    launch.prepare(options)
    command = shlex.join([*["-m"] * options.module, *options.command])
    say(f"shim check runs {command} several times, for {options.steps} steps each.")
    say("Each run has the script's own side effects: it may write logs, and overwrite checkpoints.")
    with tempfile.TemporaryDirectory(prefix="shim-check-") as folder:
        runner = Runner(options, Path(folder), say)
        try:
            levels = _try_levels(runner, options.levels, bool(options.fast or os.environ.get("SHIM_FAST") == "1"))
        except CannotCheck as error:
            notes = list(filter(None, [runner.checkpoints.note]))
            return Report(command, UNCHECKED, f"Could not check. {error}", notes=notes, output=error.output)
        except BaseException:
            if note := runner.checkpoints.note:
                say(note)
            raise
        report = Report(command, *_verdict(levels), levels, summary.cost(runner.reference.trainers[0]))
        fastest = _fastest(levels)
        report.fastest_safe_command = fastest.command if fastest else None
        report.notes += _notes(runner, report, fastest, options.steps)
        return report


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def check(
    command: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    levels: str | Sequence[str] = (),
    steps: int = check_options.STEPS,
    fast: bool = False,
    seed: int = 0,
    timeout: float = check_options.TIMEOUT,
) -> Report:
    """Compare a script's first steps in mixed precision with float32, as ``python -m shim check`` does.

    The script runs several times, in processes of its own, with its own side effects.

        report = check(["train.py", "--batch-size", "8"], levels=["O2"])
        assert report.safe, str(report)

    Args:
        command: Whatever ``shim run`` takes, its flags too: a list of words, a command line, or a script's path.
        levels: The opt levels to check. By default the script's own, with its bfloat16 twin as an alternative.
        steps: How many optimizer steps to compare.
        fast: Whether to try ``--fast`` at each safe level.
        seed: For the generators that the script does not seed.
        timeout: How many seconds a run may go without a step.
    """
    if isinstance(command, str | os.PathLike):
        command = [command] if os.path.exists(command) else shlex.split(os.fspath(command))
    words = [f"--steps={steps}", f"--seed={seed}", f"--timeout={timeout}", *["--fast"] * bool(fast)]
    if levels:
        words.append(f"--levels={levels if isinstance(levels, str) else ','.join(levels)}")
    parser = _Parser(allow_abbrev=False)
    check_options.add_arguments(parser)
    try:
        return run_check(parser.parse_args([*words, *map(str, command)]), say=lambda line: None)
    except launch.UsageError as error:
        raise ValueError(str(error)) from None
