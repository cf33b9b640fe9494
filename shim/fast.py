"""What `amp.initialize` adds under `--fast`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import nn

from shim.core.loop.record import find
from shim.graphs import speed_up
from shim.optimizers import transformers_adamw


def speed_up_all(models: Iterable[nn.Module], optimizers: Iterable[Any]) -> None:
    for model in models:
        speed_up(model)
    for record in filter(None, map(find, optimizers)):
        transformers_adamw.adopt(record.optimizer)
