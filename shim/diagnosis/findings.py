"""What a diagnosis has found, and how much of it gets printed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch.distributed as dist
from torch import nn

from shim.core.replicas import ddp as ranks

Kind = Literal["input", "output", "weights", "loss", "scale", "gradient", "statistics", "underflow"]
#: What was printed, by kind. Models share it, since a script may build a new one for every batch.
Printed = defaultdict[Kind, set[tuple[int, str | None]]]

PRINTS_PER_KIND = 5
_NAMES_PER_LINE = 8


class Suspect(NamedTuple):
    """Where a forward pass stopped being finite."""

    kind: Kind
    module: str
    message: str
    is_half: bool = False  #: the bad values were float16
    may_be_mask: bool = False
    beside: tuple[str, ...] = ()  #: for the model's own code: the layers that ran before it, latest first, or the next


class Cure(NamedTuple):
    keep: tuple[str, ...]  #: patterns for `keep_float32`
    is_tried: bool

    @property
    def sentence(self) -> str:
        """It ends with the call, ready to be copied."""
        claim = "This cures it on the same batch" if self.is_tried else "This is the first thing to try"
        return f" {claim}, if called before amp.initialize: amp.keep_float32(model, {', '.join(map(repr, self.keep))})"


@dataclass
class Finding:
    kind: Kind
    module: str | None  #: as in `named_modules()`, so "" is the model. None is somewhere outside it.
    message: str  #: from the first time
    count: int = 1
    keep_float32: tuple[str, ...] = ()  #: the patterns of the call that `message` ends with, if any


class Report:
    def __init__(self, model: nn.Module, printed: Printed | None) -> None:
        """Without `printed`, nothing is."""
        self.findings: dict[tuple[Kind, str | None], Finding] = {}
        self._classes = {name: type(module).__name__ for name, module in model.named_modules()}
        self._architecture = hash(tuple(self._classes.items()))
        self._printed = printed

    def title(self, module: str) -> str:
        return f"'{module}' ({self._classes[module]})" if module else f"the model ({self._classes['']})"

    def titles(self, modules: Sequence[str]) -> str:
        more = len(modules) - _NAMES_PER_LINE
        return ", ".join(map(self.title, modules[:_NAMES_PER_LINE])) + (f" and {more} more" if more > 0 else "")

    def add(self, kind: Kind, modules: Sequence[str | None], message: str, cure: Cure | None = None) -> None:
        """Record one message about these modules, and print it if it is news."""
        new, ending = [], cure.sentence if cure else ""
        for module in modules:
            if (kind, module) in self.findings:
                self.findings[kind, module].count += 1
            else:
                self.findings[kind, module] = Finding(
                    kind, module, message + ending, keep_float32=cure.keep if cure else ()
                )
                new.append(module)
        if self._printed is None:
            return
        printed = self._printed[kind]
        if new and len(printed) < PRINTS_PER_KIND and (key := (self._architecture, new[0])) not in printed:
            printed.add(key)
            last = " Further findings of this kind are not printed." if len(printed) == PRINTS_PER_KIND else ""
            rank = f" on rank {dist.get_rank()}" if ranks.running() else ""
            print(f"amp.diagnose{rank} [{kind}] {message}{last}{ending}", flush=True)
