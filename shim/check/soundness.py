"""Whether there is anything to compare with: the script must train in float32, and do the same each time."""

from __future__ import annotations

import math
import textwrap

from shim.check import symptoms
from shim.check.compare import APART, FIRST_STEPS, Agreement, Comparison
from shim.check.processes import Run
from shim.check.runner import Runner
from shim.check.trace import Step

#: How far two float32 runs' losses may differ: by rounding, and by this many times what their gradients have differed.
_LOSS_ROUNDING, _LOSS_GROWTH = 1e-5, 100
_SEPARATE_OUTPUTS = "Give each run a folder of its own: the check puts the run's number in place of {run} in ARGS."


class CannotCheck(Exception):
    def __init__(self, cause: str, output: str = "") -> None:
        super().__init__(cause)
        self.output = output


def failure(run: Run) -> str:
    if run.timed_out:
        return "took no step within the time limit (see --timeout)"
    return f"crashed with exit status {run.status}" if run.status else "ended without a step"


def last_words(run: Run) -> str:
    said = run.error.message if run.error else f"Its last lines were:\n{run.output}"
    first, *rest = said.splitlines()
    return "\n".join([first, *rest[-8:]])


def require_steps(run: Run, when: str) -> None:
    """Raise CannotCheck, with the cause, unless the run trained. `when` is empty for the check's first run."""
    hint = ""
    if leftovers := run.notes.leftovers:
        hint = f" It read {leftovers[0]}, which an earlier run of the check wrote. {_SEPARATE_OUTPUTS}"
    elif when and not run.traces:
        hint = f" The first run got further, so this one may have met that one's files. {_SEPARATE_OUTPUTS}"
    if run.crashed:
        error = f" ({textwrap.shorten(run.error.message, 200)})" if run.error else ""
        hint = f" {run.error.hint}{hint}" if run.error and run.error.hint else hint
        raise CannotCheck(f"The script {failure(run)}{when}{error}.{hint}", run.output)
    if not any(trace.level for trace in run.traces):
        raise CannotCheck(
            f"The script never called amp.initialize{when}, or only with enabled=False.{hint} "
            "If it has a flag for mixed precision, such as --fp16, pass that. "
            "A script that uses FP16_Optimizer instead can't be checked: it has no float32 form.",
            run.output,
        )
    if not run.trainers:
        raise CannotCheck(f"The script took no step{when} with an optimizer that amp.initialize got.{hint}", run.output)


def _unrepeatable_step(repeat: Comparison) -> tuple[Step, Agreement] | None:
    """The step at which two float32 runs part, if it is early and not chaos: a small difference that has grown."""
    steps = [
        (step, other, series.overall(series.gradient).level[t], t < FIRST_STEPS)
        for series in repeat.series
        for t, (step, other) in enumerate(zip(series.steps, series.reference, strict=True))
    ]
    apart, losses_agree = 0.0, True
    for step, other, seen, is_early in sorted(steps, key=lambda row: row[0].clock):
        allowed, passes = _LOSS_ROUNDING + _LOSS_GROWTH * apart, zip(step.passes, other.passes, strict=False)
        # A loss near zero may be a difference of larger terms, and has their rounding errors.
        losses_agree &= all(math.isclose(a.loss, b.loss, rel_tol=allowed, abs_tol=allowed) for a, b in passes)
        if not seen.distance <= APART:
            return (step, seen) if is_early and not (apart and losses_agree) else None
        apart = max(apart, seen.distance.item())
    return None


def require_repeatable(runner: Runner) -> None:
    require_steps(runner.repeat, " in a second float32 run")
    for first, second in zip(runner.reference.trainers, runner.repeat.trainers, strict=False):
        assert first.start is not None and second.start is not None
        leftovers = runner.repeat.notes.leftovers
        hint = "Look for randomness that no seed reaches: os.urandom, threads that race, data that changes, "
        hint += "or the clock as the seed of a torch.Generator or a RandomState."
        if leftovers:
            hint = f"It read {leftovers[0]}, which an earlier run of the check wrote. {_SEPARATE_OUTPUTS}"
        if Agreement.of(second.start.weights, first.start.weights).distance > 1e-5:
            raise CannotCheck(f"Two float32 runs differ too much to judge: they start from other weights. {hint}")
        if found := _unrepeatable_step(Comparison(second, first, [])):
            step, seen = found
            difference = f"at step {step.number} of {step.optimizer} their gradients have {symptoms.figures(seen)}"
            raise CannotCheck(f"Two float32 runs differ too much to judge: {difference}. {hint}")


def starts_alike(one: Run, other: Run) -> bool:
    """From the same weights, up to rounding, and with the same random numbers to come."""
    starts = [(a.start, b.start) for a, b in zip(one.trainers, other.trainers, strict=False) if a.start and b.start]
    return all(a.generators == b.generators and Agreement.of(a.weights, b.weights).distance < 0.01 for a, b in starts)


def may_not_repeat(comparison: Comparison) -> bool:
    """Whether there is so much early noise that more than the nudge may be behind it."""
    noise = (series.overall(series.gradient).noise[0].distance[:FIRST_STEPS] for series in comparison.series)
    return not all((distances <= APART).all() for distances in noise)
