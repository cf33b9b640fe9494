"""The forward pass: where values stop being finite, and what that does to running statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shim.diagnosis.findings import Cure, Kind, Report, Suspect
from shim.diagnosis.values import Span, is_additive_mask, span

_FLOAT16_MAX = torch.finfo(torch.float16).max
_GO_BACK = " Go back to a checkpoint."
_JUMP = 1e4  # in a running variance, from one batch: at the usual momentum it takes 90 batches to fade


class Batch(NamedTuple):
    """The outermost call of a forward pass: of the model, or of a layer that the script calls itself."""

    module: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class ForwardWatch:
    def __init__(self, report: Report, find_cure: Callable[[Batch, Suspect], Cure | None] | None = None) -> None:
        self._report, self._find_cure = report, find_cure
        self._variances: dict[str, float] = {}
        self._ruined: list[str] = []
        self._cures: dict[tuple[Kind, str], Cure | None] = {}
        self.culprit: Suspect | None = None  #: of the latest spoilt forward since the last pass
        self.restart()

    def restart(self) -> None:
        self._spoilt = self._is_untold = False
        self.suspect: Suspect | None = None  #: a -inf, which counts only if worse follows directly
        self._peak = 0.0  # of the latest finite values
        self._batch: Batch | None = None
        self._finished: list[str] = []
        self.half_source: str | None = None  #: the last layer, if the loss gets float16 from it

    def begin(self, batch: Batch) -> None:
        if not batch.module:
            self.restart()
        self._batch, self._finished = batch, []

    def end(self, name: str, outputs: list[Tensor]) -> None:
        """The outermost call is over."""
        if any(output.dtype == torch.float16 for output in outputs):
            self.half_source = self._finished[-1] if self._finished else "*"
        self._tell()
        if not name:
            self.report_statistics()
        if self.suspect is None or self._spoilt:
            self._batch = None

    def enter(self, name: str, module: nn.Module, caller: str | None, inputs: list[Tensor]) -> None:
        if name not in self._variances and isinstance(variance := getattr(module, "running_var", None), Tensor):
            self._variances[name] = span([variance]).peak
        if self._spoilt:
            return
        values, title = span(inputs), self._report.title
        if not values.finite:
            values = span(tensor for tensor in inputs if not is_additive_mask(tensor))
        if values.finite:
            self.suspect, self._peak = None, values.peak
        elif caller is None:
            message = f"The input of {title(name)} already holds {values.flaw}. Check the batch, or what made it."
            self._saw(values, Suspect("input", name, message))
        else:
            message = f"The first {values.flaw} comes from code in {title(caller)}, before it calls {title(name)}."
            self._saw(values, self._overflow(caller, message, inputs, following=name))

    def leave(self, name: str, module: nn.Module, outputs: list[Tensor]) -> None:
        self._check_statistics(name, module)
        if self._spoilt:
            return
        values, title = span(outputs), self._report.title(name)
        if values.finite:
            self.suspect, self._peak = None, values.peak
            self._finished += [name] if name and any(True for _ in module.parameters()) else []
        elif broken := [key for key, weight in module.named_parameters(recurse=False) if not span([weight]).finite]:
            message = f"The {broken[0]} of {title} is not finite, and so is its output.{_GO_BACK}"
            self._blame(Suspect("weights", name, message))
        elif not module.training and not span(module.buffers(recurse=False)).finite and hasattr(module, "running_var"):
            message = f"The running statistics of {title} are not finite, and so is its output. Reset them."
            self._blame(Suspect("statistics", name, message))
        else:
            message = f"The first {values.flaw} is in the output of {title}."
            self._saw(values, self._overflow(name, message, outputs))

    def _overflow(self, module: str, message: str, tensors: list[Tensor], following: str | None = None) -> Suspect:
        is_half = not span(tensor for tensor in tensors if tensor.dtype == torch.float16).finite
        if is_half:
            message += f" Values reached {self._peak:.3g} before it, and float16 ends at {_FLOAT16_MAX:.0f}."
        beside = self._finished[:-4:-1] or ([following] if following else [])
        return Suspect("output", module, message, is_half, beside=tuple(beside))

    def _saw(self, values: Span, suspect: Suspect) -> None:
        self.suspect = self.suspect or suspect
        if not values.may_be_mask:
            self._blame(self.suspect)

    def _blame(self, suspect: Suspect) -> None:
        self._spoilt, self._is_untold, self.culprit = True, True, suspect

    def _tell(self) -> None:
        """Not before the outermost call is over, since the search for a cure makes that call again."""
        if not self._is_untold or (culprit := self.culprit) is None:
            return
        self._is_untold, key = False, (culprit.kind, culprit.module)
        if key not in self._cures and self._find_cure and self._batch and culprit.kind in ("output", "weights"):
            self._cures[key] = self._find_cure(self._batch, culprit)
        cure = self.cure_for(culprit)
        message = culprit.message.removesuffix(_GO_BACK) if cure else culprit.message
        self._report.add(culprit.kind, [culprit.module], message, cure)

    def cure_for(self, culprit: Suspect | None) -> Cure | None:
        return self._cures.get((culprit.kind, culprit.module)) if culprit else None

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
        if bad_loss and self.suspect and not self._spoilt:
            self._blame(self.suspect._replace(may_be_mask=True))
        self._tell()
        self.report_statistics()
        culprit, self.culprit = self.culprit, None
        self.restart()
        return culprit
