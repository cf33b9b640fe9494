"""What one process remembers between calls. It keeps no model or optimizer alive."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from shim.core.policy import Policy
from shim.core.weak_list import WeakList


@dataclass
class Session:
    """The process's settings, and what calls that name no optimizer, such as `amp.state_dict`, speak of."""

    #: Of the latest call that made scalers. None before `initialize`.
    policy: Policy | None = None
    #: False after a call with `enabled=False`, unless another optimizer is being trained with shim.
    enabled: bool = True
    verbosity: int = 1
    #: Turn refusals of senseless options into warnings.
    lenient: bool = False
    allow_half_models: bool = False
    fuse_stock: bool = field(default_factory=lambda: os.environ.get("SHIM_FUSE_STOCK") != "0")
    models: WeakList[nn.Module] = field(default_factory=WeakList)
    #: The `OptimizerRecord` of each initialized optimizer.
    records: WeakList[Any] = field(default_factory=WeakList)
    #: Optimizers that were initialized with `enabled=False`.
    bypassed: WeakList[Any] = field(default_factory=WeakList)
    #: The latest scalers for each kind of model, by `handover`.
    rounds: dict[Any, Any] = field(default_factory=dict)
    _of_thread: threading.local = field(default_factory=threading.local)
    _latest_scalers: list[Any] = field(default_factory=list)

    @property
    def scalers(self) -> list[Any]:
        """Those that this thread last made or used. A thread that has done neither gets the latest of any."""
        return getattr(self._of_thread, "scalers", self._latest_scalers)

    def records_of_thread(self, but: Sequence[Any] = ()) -> list[Any]:
        """Trainings in other threads are none of our business, and their gradients may be in use."""
        thread = threading.get_ident()
        return [record for record in self.records if record.thread == thread and record not in but]

    def use(self, scalers: list[Any]) -> None:
        self._of_thread.scalers = self._latest_scalers = scalers
        self.enabled = True


current = Session()
