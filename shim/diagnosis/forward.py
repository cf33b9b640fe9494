"""The forward pass: where values stop being finite, and what that does to running statistics."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn

from shim.diagnosis.findings import Kind, Report
from shim.diagnosis.values import Span, is_additive_mask, span

_FLOAT16_MAX = torch.finfo(torch.float16).max
_JUMP = 1e4  # in a running variance, from one batch: at the usual momentum it takes 90 batches to fade


class Suspect(NamedTuple):
    kind: Kind
    module: str
    message: str


class ForwardWatch:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._variances: dict[str, float] = {}
        self._ruined: list[str] = []
        self._culprit: Suspect | None = None  # of the latest spoilt forward since the last pass
        self.restart()

    def restart(self) -> None:
        self._spoilt = False
        self._suspect: Suspect | None = None  # a -inf, which counts only if worse follows directly
        self._peak = 0.0  # of the latest finite values

    def enter(self, name: str, module: nn.Module, caller: str | None, inputs: list[Tensor]) -> None:
        if name not in self._variances and isinstance(variance := getattr(module, "running_var", None), Tensor):
            self._variances[name] = span([variance]).peak
        if self._spoilt:
            return
        values, title = span(inputs), self._report.title
        if not values.finite:
            values = span(tensor for tensor in inputs if not is_additive_mask(tensor))
        if values.finite:
            self._suspect, self._peak = None, values.peak
        elif caller is None:
            message = f"The input of {title(name)} already holds {values.flaw}. Check the batch, or what made it."
            self._saw(values, Suspect("input", name, message))
        else:
            message = f"The first {values.flaw} comes from code in {title(caller)}, before it calls {title(name)}."
            self._saw(values, Suspect("output", caller, message + self._range_hint(inputs)))

    def leave(self, name: str, module: nn.Module, outputs: list[Tensor]) -> None:
        self._check_statistics(name, module)
        if self._spoilt:
            return
        values, title = span(outputs), self._report.title(name)
        if values.finite:
            self._suspect, self._peak = None, values.peak
        elif broken := [key for key, weight in module.named_parameters(recurse=False) if not span([weight]).finite]:
            message = f"The {broken[0]} of {title} is not finite, and so is its output. Go back to a checkpoint."
            self._blame(Suspect("weights", name, message))
        elif not module.training and not span(module.buffers(recurse=False)).finite and hasattr(module, "running_var"):
            message = f"The running statistics of {title} are not finite, and so is its output. Reset them."
            self._blame(Suspect("statistics", name, message))
        else:
            message = f"The first {values.flaw} is in the output of {title}.{self._range_hint(outputs)}"
            self._saw(values, Suspect("output", name, message))

    def _range_hint(self, tensors: list[Tensor]) -> str:
        if not span(tensor for tensor in tensors if tensor.dtype == torch.float16).finite:
            return f" Values reached {self._peak:.3g} before it, and float16 ends at {_FLOAT16_MAX:.0f}."
        return ""

    def _saw(self, values: Span, suspect: Suspect) -> None:
        self._suspect = self._suspect or suspect
        if not values.may_be_mask:
            self._blame(self._suspect)

    def _blame(self, suspect: Suspect) -> None:
        self._spoilt, self._culprit = True, suspect
        self._report.add(suspect.kind, [suspect.module], suspect.message)

    def _check_statistics(self, name: str, module: nn.Module) -> None:
        buffers = dict(module.named_buffers(recurse=False))
        if "running_var" in buffers:
            variance = span([buffers["running_var"]])
            jumped = variance.peak > _JUMP * self._variances.get(name, variance.peak) > 0
            if jumped or not variance.finite or not span([buffers.get("running_mean")]).finite:
                self._ruined.append(name)
            self._variances[name] = variance.peak

    def report_statistics(self) -> None:
        ruined, self._ruined = list(dict.fromkeys(self._ruined)), []
        if ruined:
            self._report.add(
                "statistics",
                ruined,
                f"A bad batch has ruined the running statistics of {self._report.titles(ruined)}. Skipping the step "
                "does not undo that, and it shows only in eval mode. Call reset_running_stats() on them, or go back "
                "to a checkpoint.",
            )

    def end_pass(self, bad_loss: bool) -> Suspect | None:
        """Where a forward since the last pass went wrong, if one did."""
        if bad_loss and self._suspect and not self._spoilt:
            self._blame(self._suspect)
        self.report_statistics()
        culprit, self._culprit = self._culprit, None
        self.restart()
        return culprit
