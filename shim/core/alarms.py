"""Warnings about a script that runs, but does not train as its author thinks."""

from __future__ import annotations

import os
import sys
import warnings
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


def missed_gradients(weights: list[Tensor], had_pass: bool) -> None:
    if not had_pass:
        warn(
            f"optimizer.step() ignores the gradients of {_names(weights)}: they never reached the float32 master "
            "weights. Run backward inside `with amp.scale_loss(loss, optimizer) as scaled_loss:`, and pass it "
            "every optimizer that needs these gradients."
        )
    else:
        warn(
            f"The gradients of {_names(weights)} were changed after they had been passed to the float32 master "
            "weights, so optimizer.step() ignores the change. Clip or edit the gradients of "
            "amp.master_params(optimizer), not of model.parameters(), and run every backward inside amp.scale_loss."
        )


def scaled_gradients(params: list[Tensor]) -> None:
    warn(
        f"optimizer.step() is about to apply gradients that are still multiplied by the loss scale: {_names(params)}. "
        "Pass amp.scale_loss every optimizer that needs the loss's gradients, as a list."
    )


def casts_are_off() -> None:
    warn(
        "This model runs in float32, because torch.autocast(enabled=False) around it turns amp's casts off too. Apex "
        "ignored such a block. For mixed precision, put contextlib.nullcontext() in its place; for float32 without "
        "this warning, amp.disable_casts()."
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
