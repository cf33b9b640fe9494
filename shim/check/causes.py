"""From a symptom to its likely cause, and to a remedy. A guess that is wrong here changes no verdict."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from shim.check import lines, symptoms
from shim.check.compare import Comparison
from shim.check.report import Fault
from shim.check.symptoms import Kind, Symptom
from shim.check.text import listing
from shim.check.trace import Change, Line, Start, Step, Touch

_SMALLEST_NORMAL = torch.finfo(torch.float16).tiny
_STATE_DICT_COPIES = "state_dict() of a half model holds float32 copies, not its tensors: what goes through it is lost."


class Cause(NamedTuple):
    text: str
    remedy: str
    line: Line | None = None
    keep: tuple[str, ...] = ()  #: patterns for `keep_float32`
    where: tuple[str, ...] = ()  #: what is at fault, if the symptom shows elsewhere


class Evidence(NamedTuple):
    symptom: Symptom
    comparison: Comparison
    start: Start
    eps: float
    touches: Callable[[Symptom], list[Touch]]  #: costs a run

    @property
    def uncast_level(self) -> str:
        return "O4" if self.start.half is torch.bfloat16 else "O1"

    def patterns(self, names: list[str]) -> tuple[str, ...]:
        """Names as the model has them, with one pattern for all layers of a stack. A whole model has none."""
        models = sorted(self.start.models, key=len, reverse=True)
        inside = [next((name[len(m) + 1 :] for m in models if name.startswith(f"{m}.")), "") for name in names]
        return tuple(dict.fromkeys(re.sub(r"\.\d+\.", ".*.", name) for name in inside if name))[:4]

    def touching(self, *changes: Change) -> Line | None:
        """The first line that was seen to change the symptom's tensors in one of these ways."""
        found = (touch.line for touch in self.touches(self.symptom) if touch.change in changes)
        return next((line for line in found if "zero_grad" not in lines.code(line)), None)

    def matching(self, pattern: str) -> Line | None:
        """The script's line that matches, and is nearest to its call of `step`."""
        step = self.symptom.step or self.comparison.level.steps[0]
        return lines.nearest(pattern, step.line or Line("", 0), self.start.sources)


def _keeping(evidence: Evidence, text: str, names: list[str], otherwise: str) -> Cause:
    if not (keep := evidence.patterns(names)):
        return Cause(text, otherwise)
    call = f"amp.keep_float32(model, {', '.join(map(repr, keep))})"
    return Cause(text, f"Call {call} before amp.initialize, or give shim run --keep-float32.", keep=keep)


def _rounded(evidence: Evidence, constants: list[str], consequence: str) -> Cause:
    owners = [name.rpartition(".")[0] for name in constants]
    parts = [name if owner in evidence.start.models else owner for name, owner in zip(constants, owners, strict=True)]
    text = f"{listing(constants, 3)} lost digits when the model was cast to half, and {consequence}."
    cause = _keeping(evidence, text, parts, f"Use {evidence.uncast_level}, which leaves buffers in float32.")
    return cause._replace(where=tuple(constants))


def _in_forward(evidence: Evidence) -> Cause | None:
    if not (bad := symptoms.first_bad_layer(evidence.comparison, evidence.eps)):
        return None
    layer, seen = bad
    if constants := symptoms.constants_near(evidence.comparison, layer):
        return _rounded(evidence, constants, f"{layer} magnifies that")
    if layer in evidence.start.models and (constants := evidence.comparison.rounded_constants):
        return _rounded(evidence, constants, "the script magnifies that")
    problem = "needs more digits or more range than half precision has" if seen.own.isfinite() else "is not finite"
    otherwise = "Do that part in float32: call .float() on its inputs, under amp.disable_casts()."
    return _keeping(evidence, f"The forward pass of {layer} {problem}.", [layer], otherwise)._replace(where=(layer,))


def _of_loss(evidence: Evidence) -> Cause:
    if cause := _in_forward(evidence):
        return cause
    if constants := evidence.comparison.rounded_constants:
        return _rounded(evidence, constants, "the loss may not bear that")
    return Cause(
        "A value in the forward pass or the loss is out of half precision's range.",
        "shim run --diagnose names the operation. Keep it in float32, or use bfloat16 (O4, O5) for its range.",
    )


def _of_state(evidence: Evidence) -> Cause:
    symptom, line = evidence.symptom, evidence.touching(Change.VALUE)
    if symptom.ratio > 20 and not symptom.is_half and _scale(evidence.comparison.level.steps[0]) > 1:
        return Cause(
            "It is trained with a gradient that is still scaled: scale_loss unscales only its optimizers' parameters.",
            "Give it to an optimizer that amp.initialize gets, or take its gradient with amp.grad.",
            line,
        )
    if not evidence.start.casts_model:
        return Cause(
            "It is computed from half-precision values, or from gradients that amp does not unscale.",
            "Update it from float32 values, under amp.disable_casts().",
            line,
        )
    if symptom.ratio < 1e-6 and line and lines.mentions_before(line, "state_dict()"):
        return Cause(
            _STATE_DICT_COPIES,
            "Make the copy before amp.initialize, so that it stays float32, and call state_dict() anew for each update."
            f" Or use {evidence.uncast_level}.",
            line,
        )
    if symptom.is_half:
        text = "It is stored in half precision, which rounds its small changes away."
        otherwise = f"Keep it in float32: make the copy before amp.initialize, or use {evidence.uncast_level}."
        return _keeping(evidence, text, list(symptom.names), otherwise)._replace(line=line)
    return Cause(
        "It is computed from tensors that are half, or stale, once the model is cast.",
        f"Update it from amp.master_params(optimizer), or use {evidence.uncast_level}.",
        line,
    )


def _scale(step: Step) -> float:
    return max((each.scale for each in step.passes), default=1.0)


def _underflows(step: Step, reference: Step, names: list[str]) -> bool:
    rows = [reference.names.index(name) for name in names]
    is_tiny = 0 < reference.largest[rows].max() * _scale(step) < _SMALLEST_NORMAL
    return bool(is_tiny or (step.zeros - reference.zeros)[rows].max() > 0.2)


def _losses_differ(step: Step, reference: Step, eps: float) -> bool:
    pairs = zip(step.passes, reference.passes, strict=False)
    return any(not math.isclose(ours.loss, theirs.loss, rel_tol=16 * eps) for ours, theirs in pairs)


def _of_handling(evidence: Evidence, step: Step) -> Cause | None:
    """What the script was seen to do to the gradients."""
    is_scaled, has_masters = _scale(step) != 1, evidence.start.has_masters
    if is_scaled and (line := evidence.touching(Change.IN_BLOCK)):
        return Cause(
            "The script clips or changes the gradients inside amp.scale_loss, where they are still scaled.",
            "Move that after the with block, and give it amp.master_params(optimizer).",
            line,
        )
    if has_masters and (line := evidence.touching(Change.AFTER_BLOCK)):
        return Cause(
            "The script clips or changes the half weights' gradients. The optimizer steps with the master weights'"
            " gradients, which that misses.",
            "Use amp.master_params(optimizer) in place of model.parameters() there.",
            line,
        )
    if has_masters and (line := evidence.touching(Change.PLAIN_BACKWARD)):
        return Cause(
            "The gradients of a backward outside amp.scale_loss never reach the master weights.",
            "Run every backward in amp.scale_loss for this optimizer.",
            line,
        )
    return None


def _of_gradient(evidence: Evidence) -> Cause:
    symptom, start = evidence.symptom, evidence.start
    step, reference = symptom.step, symptom.reference
    assert step is not None and reference is not None
    scale, bfloat16 = _scale(step), "use bfloat16 (O4, O5)"

    if cause := (step.number == 1 and _in_forward(evidence)) or _of_handling(evidence, step):
        return cause
    if start.half is torch.float16 and not start.dynamic and not math.isfinite(symptom.ratio) and scale > 1:
        return Cause(
            f"The gradients overflow float16 at the static loss scale of {scale:g}, which skips no step.",
            f'Pass loss_scale="dynamic", or {bfloat16}.',
            evidence.matching(r"loss_scale\s*="),
        )
    if start.half is torch.float16 and symptom.ratio < 2 and _underflows(step, reference, list(symptom.names)):
        text = f"The gradients underflow float16 at a loss scale of {scale:g}."
        if start.dynamic:
            return Cause(text, f"Multiply the loss by a large constant, or {bfloat16}.")
        return Cause(text, f'Pass loss_scale="dynamic", or {bfloat16}.', evidence.matching(r"loss_scale\s*="))
    runs = evidence.comparison.reference, evidence.comparison.level
    early, ours = ([each for each in run.steps if each.optimizer == step.optimizer] for run in runs)
    perturbation = min(each.perturbation.size for each in early)
    is_cured = any(each.perturbation.is_float32 for each in ours)
    if perturbation < 4 * evidence.eps and symptom.cosine < 0.97 and not is_cured:
        return Cause(
            f"Between two passes the script moves the weights by {perturbation:.0e} of their size, which half precision"
            " rounds away: a finite difference with too small a radius.",
            "Use a larger radius (the DARTS paper has 0.01 over the direction's norm), or take this step in float32:"
            " at O1, under amp.disable_casts(), with torch.backends.cudnn.allow_tf32 = False.",
            evidence.matching(r"(?i)^(r|radius|eps\w*)\s*=.*/"),
        )
    by_hand, losses_differ = evidence.matching(r"autograd\.grad\("), _losses_differ(step, reference, evidence.eps)
    if scale > 1 and (symptom.ratio > 2 or (by_hand and losses_differ)):
        return Cause(
            "Gradients that are still scaled are put to use, such as those that torch.autograd.grad gives for the"
            " scaled loss.",
            "Take them with amp.grad(loss, inputs, optimizer), which unscales, or pass model= to amp.scale_loss.",
            by_hand or evidence.touching(Change.AFTER_BLOCK),
        )
    if losses_differ:
        if constants := evidence.comparison.rounded_constants:
            return _rounded(evidence, constants, "the loss magnifies that")
        return Cause(
            "The loss differs already, though each layer's first output agrees.",
            "Compute the loss from float32 values, under amp.disable_casts(), and keep its targets in float32.",
            step.passes[0].line,
        )
    text = f"The backward pass of {symptom.names[0]} needs more digits, or more range, than half precision has."
    owners = [name.rpartition(".")[0] for name in symptom.names[:1]]
    return _keeping(evidence, text, owners, "Do that part in float32, under amp.disable_casts().")


def _of_edit(evidence: Evidence) -> Cause:
    line = evidence.touching(Change.VALUE)
    if line and lines.mentions_before(line, "state_dict()"):
        return Cause(_STATE_DICT_COPIES, "Call load_state_dict with the changed tensors afterwards.", line)
    return Cause(
        "The script changes the half weights, and each step overwrites them from the master weights."
        if evidence.start.has_masters
        else "The script changes half weights by less than they can hold.",
        "Call amp.weights_to_masters(optimizer) after the change. For a small one, change amp.master_params(optimizer)"
        " and call amp.masters_to_weights(optimizer).",
        line,
    )


def _of_frozen(evidence: Evidence) -> Cause:
    return Cause(
        "The script drops the half weights' gradients, but the optimizer steps with the master weights' gradients.",
        "Drop the gradients of amp.master_params(optimizer), or freeze with requires_grad_(False).",
        evidence.touching(Change.AFTER_BLOCK),
    )


def _of_update(evidence: Evidence) -> Cause:
    if evidence.start.casts_model and not evidence.start.has_masters:
        return Cause(
            "The optimizer works on half weights, where small updates round away and its own state underflows.",
            "Use O2, which adds float32 master weights.",
        )
    return Cause(
        "The gradients agree, so the optimizer's state or settings differ at this level, or it magnifies rounding"
        " errors, as L-BFGS can.",
        "Build the optimizer over the model's parameters, and step the one that amp.initialize was given. If it"
        " magnifies errors, give it more digits: O1 in place of bfloat16, or O0.",
    )


def _of_overflow(evidence: Evidence) -> Cause:
    if evidence.symptom.ratio != 0:
        return Cause(
            "The script uses the gradients of a pass that overflowed. Only the optimizer's own step is skipped.",
            "Leave that out when the gradient is not finite, or after step when"
            " amp.status(optimizer).last_step_skipped. For a move that is undone again, as in a finite difference,"
            " gradient.nan_to_num(1, 1, 1) will do.",
            evidence.touching(Change.NOT_FINITE) or evidence.touching(Change.VALUE),
        )
    return Cause(
        "The gradients are not finite at any scale: an operation fails in half, or old gradients are never cleared.",
        "shim run --diagnose names the operation. Keep it in float32, and zero the gradients before each step.",
    )


_RULES = {
    Kind.STATE: _of_state,
    Kind.EDIT: _of_edit,
    Kind.FORWARD: _of_loss,
    Kind.LOSS: _of_loss,
    Kind.FROZEN: _of_frozen,
    Kind.GRADIENT: _of_gradient,
    Kind.UPDATE: _of_update,
    Kind.OVERFLOW: _of_overflow,
}


def explain(symptom: Symptom, comparison: Comparison, eps: float, touches: Callable[[Symptom], list[Touch]]) -> Fault:
    assert comparison.level.start is not None
    cause = _RULES[symptom.kind](Evidence(symptom, comparison, comparison.level.start, eps, touches))
    step = symptom.step or next((s for s in comparison.level.steps if s.clock >= symptom.clock), None)
    return Fault(
        kind=symptom.kind.name.lower(),
        what=symptom.text,
        step=step.number if step and math.isfinite(symptom.clock) else None,
        optimizer=symptom.step.optimizer if symptom.step else None,
        names=list(cause.where or symptom.names),
        cause=cause.text,
        remedy=cause.remedy,
        line=lines.quote(cause.line) if cause.line else None,
        keep_float32=list(cause.keep),
    )
