"""Warnings about a script that runs, but does not train as its author thinks."""

from __future__ import annotations

import os
import sys
import warnings
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

from shim.core import bulk, recording, session
from shim.core.ledger import Ledger
from shim.core.roster import Roster
from shim.kernels.settings import Slot

LONG_RUN = 25  # skips in a row: the usual search from 2**16 down to 1 takes 16
_LIBRARIES = tuple(folder + os.sep for folder in (os.path.dirname(os.path.dirname(__file__)), *torch.__path__))


def warn(message: str) -> None:
    """Warn from the script's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _names(params: Iterable[Tensor]) -> str:
    known = {id(p): name for model in session.current.models for name, p in model.named_parameters()}
    names = [known.get(id(p), f"a tensor of shape {tuple(p.shape)}") for p in params]
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


class MissedGradients:
    """Notices work on the half gradients that the masters never see."""

    def __init__(self) -> None:
        self._armed = True
        self.awaits_step = False  #: there has been a pass since the last step
        self._missed: list[Tensor] = []
        self._weights: list[Tensor] = []  # those that had a gradient when last seen
        self._ids: list[int] = []
        self._versions: list[int] = []
        self._witness: weakref.ref[Tensor] | None = None  # tells new gradients from old ones at the same addresses

    def after_own_pass(self, roster: Roster) -> None:
        self.awaits_step, self._missed = self._armed and bool(roster.weights), []
        self.accept(roster)

    def forget_pass(self) -> None:
        self.awaits_step, self._missed = False, []

    def accept(self, roster: Roster) -> None:
        """Take the half gradients as they are now to be in order."""
        if self.awaits_step:
            halves, self._weights = bulk.where_present(bulk.grads(roster.weights), roster.weights)
            self._ids, self._versions = bulk.ids(halves), bulk.versions(halves)
            self._witness = weakref.ref(halves[0]) if halves else None

    def look(self, roster: Roster) -> None:
        """Note the weights whose gradients have changed since `accept`."""
        halves, weights = bulk.where_present(bulk.grads(roster.weights), roster.weights)
        same_pass = self._witness is not None and self._witness() is not None
        if same_pass and bulk.ids(halves) == self._ids and bulk.versions(halves) == self._versions:
            return
        if not halves or recording.capturing(roster.device):  # zeroing them all is no attempt to steer the step
            return
        untouched = set(zip(self._ids, self._versions, strict=True)) if same_pass or self.awaits_step else set()
        now = zip(weights, halves, bulk.versions(halves), strict=True)
        self._missed += [weight for weight, grad, version in now if (id(grad), version) not in untouched and grad.any()]
        if self.awaits_step:
            self._missed += [weight for weight in self._weights if weight.grad is None]

    def before_step(self, roster: Roster) -> None:
        had_pass = self.awaits_step
        # Without a pass of its own, it may still have got gradients through masters that it shares.
        if had_pass or (self._armed and roster.weights and not bulk.any_present(bulk.grads(roster.masters))):
            self.look(roster)
        missed = list({id(weight): weight for weight in self._missed}.values())
        self.forget_pass()
        if not missed:
            return
        self._armed = False
        if not had_pass:
            warn(
                f"optimizer.step() ignores the gradients of {_names(missed)}: they never reached the float32 master "
                "weights. Run backward inside `with amp.scale_loss(loss, optimizer) as scaled_loss:`, and pass it "
                "every optimizer that needs these gradients."
            )
        else:
            warn(
                f"The gradients of {_names(missed)} were changed after they had been passed to the float32 master "
                "weights, so optimizer.step() ignores the change. Clip or edit the gradients of "
                "amp.master_params(optimizer), not of model.parameters(), and run every backward inside amp.scale_loss."
            )


class SkipRun:
    """Explains a long run of skipped steps, once."""

    def __init__(self) -> None:
        self._explained: int | None = None  # the number of steps taken before the run that was explained

    def check(self, ledger: Ledger, roster: Roster) -> None:
        """Call while the step's gradients still exist."""
        known = ledger.known
        if known[Slot.STREAK] < LONG_RUN or known[Slot.TAKEN] == self._explained or recording.capturing(roster.device):
            return
        self._explained = known[Slot.TAKEN]
        grads, params = bulk.where_present(bulk.grads(roster.masters + roster.direct), roster.weights + roster.direct)
        bad = [param for param, grad in zip(params, grads, strict=True) if not grad.to_dense().isfinite().all()]
        if known[Slot.BAD_LOSS]:
            cause = (
                "the loss itself is not finite (inf or NaN), which no loss scale can cure. Check the batch, the "
                "learning rate and the forward pass"
            )
        else:
            cause = (
                "the loss is finite, but the gradients overflow at every scale tried. Look for a steep point in the "
                "backward pass (sqrt, log or a division near 0), lower min_loss_scale if you set it, or try O4 or O5"
            )
        where = f" Gradients are not finite for {_names(bad)}." if bad else ""
        warn(
            f"{known[Slot.STREAK]} optimizer steps in a row were skipped: {cause}.{where} The weights are unchanged. "
            "amp.diagnose(model) finds the module where it starts."
        )
