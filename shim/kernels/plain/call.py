"""One call of a rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor


class Call(NamedTuple):
    """The arguments of `dispatch.apply`. The scalars are on the device of every row's first tensor."""

    name: str
    columns: Sequence[Any]  #: each is None, or a list of tensors and Nones
    settings: Sequence[float] | Tensor = ()
    skip: Tensor | None = None
    flag: Tensor | None = None
    factor: Tensor | None = None
    per_row: Tensor | None = None
    sums: bool = False
