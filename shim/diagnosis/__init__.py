"""`amp.diagnose`: where an overflow comes from. Nothing here is imported, or runs, until it is asked for."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from shim.core import events
from shim.diagnosis import cure
from shim.diagnosis.backward import BackwardWatch
from shim.diagnosis.findings import Cure, Finding, Printed, Report
from shim.diagnosis.forward import ForwardWatch
from shim.diagnosis.hooks import Hooks, readable
from shim.diagnosis.values import span

__all__ = ["Diagnosis", "Finding", "diagnose"]

_watched: weakref.WeakKeyDictionary[nn.Module, Diagnosis] = weakref.WeakKeyDictionary()
_printed: Printed = defaultdict(set)


class Diagnosis:
    """The watch on one model. It ends with `remove()`, with its `with` block, or with the model."""

    def __init__(self, model: nn.Module) -> None:
        self._model = watched = weakref.ref(model)
        self._report = Report(model, _printed)
        self._forward = ForwardWatch(self._report, lambda batch, suspect: cure.find(watched(), batch, suspect))
        self._backward = BackwardWatch(self._report)
        self._hooks = Hooks(model, self._forward, self._backward)

    @property
    def findings(self) -> list[Finding]:
        """One for each kind and module, oldest first. They outlast the watch."""
        return list(self._report.findings.values())

    def remove(self) -> None:
        self._hooks.remove()
        self._backward.on = False
        if (model := self._model()) is not None and _watched.get(model) is self:
            del _watched[model]
        if not _watched:
            events.remove(_verdicts)

    def __enter__(self) -> Diagnosis:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _owners(self, params: Sequence[Tensor]) -> list[str]:
        """The modules that hold any of these parameters."""
        model, wanted = self._model(), set(map(id, params))
        named = model.named_parameters() if model is not None else ()
        return list(dict.fromkeys(name.rpartition(".")[0] for name, param in named if id(param) in wanted))


def diagnose(model: nn.Module) -> Diagnosis:
    """Watch `model`, and print where values or gradients stop being finite, or underflow. This slows training.

    A report of an overflow ends with the `keep_float32` call that cures it. A model that is being watched already
    gives the same object again. Its copies are not watched.

        with amp.diagnose(model) as diagnosis:
            train(model)
        print(diagnosis.findings)

    Args:
        model: A module, or a DataParallel or DistributedDataParallel wrapper of one.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"amp.diagnose needs an nn.Module, not {type(model).__name__}. Call it once for each model.")
    if isinstance(model, DataParallel | DistributedDataParallel):
        return diagnose(model.module)
    if not _watched:
        _printed.clear()
    if model not in _watched:
        _watched[model] = Diagnosis(model)
    if _verdicts not in events.listeners:
        events.add(_verdicts)
    return _watched[model]


class _Verdicts(events.Listener):
    def backward_done(self, backward: events.BackwardPass) -> None:
        if _watched and readable():
            _after_backward(backward.loss, backward.scale, *backward.scaled_grads())


_verdicts = _Verdicts()


def _after_backward(loss: Tensor, scale: float | Tensor, params: Sequence[Tensor], grads: Sequence[Any]) -> None:
    """Give one verdict on a pass, however many watched models it went through."""
    involved = [each for each in _watched.values() if each._backward.reached or each._owners(params)]
    value = span([loss])
    sources = [each._forward.half_source for each in involved]
    culprits = [(each, culprit) for each in involved if (culprit := each._forward.end_pass(not value.finite))]
    bad = [param for param, grad in zip(params, grads, strict=True) if involved and not span([grad]).finite]
    if involved and not value.finite:
        each, culprit = culprits[0] if culprits else (involved[0], None)
        cause = (
            f"It goes back to the {culprit.kind} of {each._report.title(culprit.module)}."
            if culprit
            else "No module was seen to go wrong, so check the targets, the loss function and any compiled code."
        )
        message = f"The loss is {value.flaw} before scaling, so no loss scale can help. {cause}"
        remedy = each._forward.cure_for(culprit)
        if culprit is None and value.flaw != "NaN" and (source := sources[0]):  # the loss's own code overflowed
            remedy = Cure((source,), is_tried=False)
        each._report.add("loss", [culprit.module if culprit else None], message, remedy)
    elif bad:
        _explain_gradients(involved, bad, float(scale))
    for each in involved:
        if value.finite and not bad:
            each._backward.report_underflow(float(scale))
        each._backward.restart()


def _explain_gradients(involved: list[Diagnosis], bad: list[Tensor], scale: float) -> None:
    if bursts := {each._backward.burst: each._backward for each in involved if each._backward.burst}:
        bursts[min(bursts)].report_burst(scale)
        return
    for each in involved:
        if owners := each._owners(bad):
            each._report.add(
                "gradient",
                [None],
                f"The loss is finite, but at loss scale {scale:g} the parameters of {', '.join(map(repr, owners[:8]))} "
                "got gradients that are not. No watched operation made them: they come from a sum of gradients, "
                "another rank, or compiled or scripted code.",
            )
