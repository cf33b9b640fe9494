"""Trying one variant: its runs, the float32 runs that it is measured against, and what they show."""

from __future__ import annotations

import functools

import torch

from shim.check import causes, lines, overflows, soundness, summary, symptoms
from shim.check.compare import Comparison
from shim.check.processes import Run
from shim.check.report import Fault, LevelReport
from shim.check.runner import FLOAT32, Runner, Variant
from shim.check.soundness import CannotCheck
from shim.check.symptoms import Kind, Symptom
from shim.check.trace import Change, Touch

_MOST_FAULTS = 3  # of a level, beside an overflow. Each may cost a run.
_WATCHED_WEIGHTS = 8  # the first ones, where embeddings are. Each is looked at after every line.


def _is_injected(symptom: Symptom) -> bool:
    return symptom.kind is Kind.OVERFLOW and symptom.step is not None and symptom.step.late


def _own_faults(found: list[tuple[Symptom, Comparison]]) -> list[tuple[Symptom, Comparison]]:
    """The earliest of each kind, without what merely follows once training has gone another way.

    An injected overflow comes last: it follows from no other fault, and none follows from it.
    """
    kept: dict[tuple[Kind, str], tuple[Symptom, Comparison]] = {}
    natural = [pair for pair in found if not _is_injected(pair[0])]
    for symptom, comparison in sorted(natural, key=lambda pair: (pair[0].clock, pair[0].kind)):
        has_departed = any(kind is not Kind.STATE for kind, _ in kept)
        is_stalled = symptom.kind is Kind.STATE and symptom.is_half and symptom.ratio < 1
        if not has_departed or is_stalled or symptom.kind in (Kind.EDIT, Kind.FROZEN):
            kept.setdefault((symptom.kind, symptom.owner), (symptom, comparison))
    faults = list(kept.values())[:_MOST_FAULTS]
    if all(symptom.kind is not Kind.OVERFLOW for symptom, _ in faults):
        faults += [pair for pair in found if _is_injected(pair[0])][:1]
    return faults


class Trial:
    def __init__(self, runner: Runner, variant: Variant) -> None:
        self.runner, self.variant = runner, variant
        self.natural = self._run("the script's own level" if variant.level is None else variant.level)
        self.level = next((trace.level for trace in self.natural.traces if trace.level), variant.level or "")

    @property
    def flags(self) -> list[str]:
        return [*(f"--keep-float32 {pattern}" for pattern in self.variant.keep), *["--fast"] * self.variant.fast]

    def _run(self, purpose: str, **orders: object) -> Run:
        return self.runner.run(self.variant, " ".join([purpose, *self.flags]), inject=True, **orders)

    def _settle(self) -> tuple[Run, list[float]]:
        """A run that skips no step, and so sees float32's batches at float32's weights."""
        run, scales = self.natural, []
        for margin in (2, 8):
            if lower := overflows.lower_scales(run, margin):
                scales = lower
                run = self._run(f"{self.level} from a loss scale that skips nothing", first_scales=scales)
        return run, scales

    def _compare(self, run: Run, noise: list[Run]) -> list[Comparison]:
        for other in noise:
            if not other.trainers:
                soundness.require_steps(other, " in a later float32 run")
        ranks = zip(*(each.trainers for each in (run, self.runner.reference, *noise)), strict=False)
        return [Comparison(ours, reference, others) for ours, reference, *others in ranks]

    def _examine(self, run: Run, half: torch.dtype) -> tuple[list[Comparison], list[tuple[Symptom, Comparison]]]:
        """A suspicion costs three more float32 runs. Of two opposite nudges, one tips whatever is on a knife's edge."""
        runner, eps = self.runner, torch.finfo(half).eps

        def look(noise: list[Run]) -> tuple[list[Comparison], list[tuple[Symptom, Comparison]]]:
            comparisons = self._compare(run, noise)
            return comparisons, [(symptom, each) for each in comparisons for symptom in symptoms.find(each, eps)]

        comparisons, found = look([runner.nudged(half)])
        if found or (not runner.is_repeatable and soundness.may_not_repeat(comparisons[0])):
            soundness.require_repeatable(runner)
        runner.is_repeatable = True
        if found:
            return look([runner.nudged(half), runner.nudged(half, 1.5, 1), runner.nudged(half, -1.5, 1), runner.repeat])
        return comparisons, found

    def _drill(self, run: Run, scales: list[float]) -> Run:
        """A run that was over or spoilt before the injected overflow is repeated, with one after its first step."""
        if overflows.was_drilled(run) and all(map(_is_injected, overflows.symptoms(run))):
            return run
        return self._run(f"{self.level} with an early overflow", steps=1, first_scales=scales)

    def _touches(self, scales: list[float], symptom: Symptom) -> list[Touch]:
        """What a level loses of a change of values shows only in float32."""
        if not symptom.names:
            return []
        names, steps = tuple(symptom.names[:2]), int(symptom.clock) + 2
        if symptom.kind in (Kind.STATE, Kind.EDIT):
            run = self.runner.watched(FLOAT32, names, steps, unscaled=True)
        elif symptom.kind is Kind.OVERFLOW:
            # A weight that is spoilt and then restored shows only in the buffers of a forward pass.
            weights = max((step.names for step in self.natural.trainers[0].steps), key=len)[:_WATCHED_WEIGHTS]
            run = self.runner.watched(self.variant, (*names, *weights), 1, inject=True, first_scales=scales)
        else:
            run = self.runner.watched(self.variant, names, steps, first_scales=scales)
        touches = (touch for trace in run.traces for touch in trace.touches)
        return [touch for touch in touches if touch.name in names or touch.change is Change.NOT_FINITE]

    def _crash(self, run: Run, when: str) -> Fault:
        return Fault(
            kind="crash",
            what=f"the script {soundness.failure(run)}{when}, though not in float32",
            cause=soundness.last_words(run),
            line=lines.quote(run.error.line) if run.error and run.error.line else None,
            remedy="Let the loop go on when gradients are not finite: a dynamic loss scale overflows now and then."
            if when
            else "Give that line the dtype that it needs, with .float(), or use another level.",
        )

    def judge(self, decides: bool) -> LevelReport:
        report = LevelReport(" ".join([self.level, *self.flags]), self.runner.command(self.variant), decides, [])
        run, scales = self._settle()
        if overflows.has_crashed(run) or not run.trainers:
            report.faults.append(self._crash(run, ""))
        if not run.trainers or (start := run.trainers[0].start) is None:
            return report
        half = start.half or torch.float16
        comparisons, found = self._examine(run, half)
        found += [(symptom, comparisons[0]) for symptom in overflows.symptoms(run)]
        crashes, report.faults = report.faults, []

        if not start.dynamic:
            report.injected_overflow = "not tried: a static scale skips nothing"
        elif not crashes:
            drill = self._drill(run, scales)
            spoilt = list(overflows.symptoms(drill))
            found += [(symptom, comparisons[0]) for symptom in spoilt if drill is not run]
            if drill.crashed and any(trace.injected for trace in drill.traces):
                crashes.append(self._crash(drill, " after an injected overflow"))
            if spoilt or crashes:
                report.injected_overflow = "not survived"
            else:
                report.injected_overflow = "survived" if overflows.was_drilled(drill) else "not tried: too few steps"

        if found and (blow_up := comparisons[0].blow_up) and min(each.clock for each, _ in found) >= blow_up.clock:
            raise CannotCheck(
                f"The script diverges even in float32, by step {blow_up.number}. Lower its learning rate."
            )
        touches, eps = functools.partial(self._touches, scales), torch.finfo(half).eps
        report.faults = [causes.explain(*pair, eps, touches) for pair in _own_faults(found)] + crashes
        if not report.faults and not comparisons[0].series:
            raise CannotCheck(f"The script took no step at {self.level} that a float32 run took too.", run.output)

        report.optimizers = summary.optimizers(comparisons[0], self.natural.trainers[0], half)
        report.state = summary.state(comparisons[0])
        report.activation_headroom = summary.activation_headroom(run.trainers[0], half)
        report.warnings = self.natural.trainers[0].warnings
        report.cost = summary.cost(run.trainers[0])
        return report
