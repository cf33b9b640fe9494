"""Parameters that are in several optimizers. Each has one master, whose gradient must last until all have stepped."""

from __future__ import annotations

import weakref
from itertools import chain

from torch import Tensor

from shim.core import tensor_lists
from shim.core.weights.masters import Master


class SharedParams:
    """What one optimizer has in common with others. False if that is nothing."""

    def __init__(self) -> None:
        self._common: weakref.WeakKeyDictionary[SharedParams, list[Tensor]] = weakref.WeakKeyDictionary()
        #: The ids of shared masters whose gradient this optimizer has used, and has left for the others.
        self._already_stepped: set[int] = set()

    def __bool__(self) -> bool:
        return bool(self._common)

    def share(self, other: SharedParams, params: list[Tensor]) -> None:
        self._common[other] = other._common[self] = params

    def params(self) -> list[Tensor]:
        return list(chain.from_iterable(self._common.values()))

    def drop_used_grads(self, by_anyone: bool) -> None:
        """Drop gradients that this optimizer has stepped with. A new pass also ends those that the others have."""
        everyone = [self, *self._common]
        used = set().union(*(owner._already_stepped for owner in (everyone if by_anyone else [self])))
        stale = [param for param in self.params() if id(param) in used]
        tensor_lists.clear_grads(stale)
        for owner in everyone:
            owner._already_stepped.difference_update(tensor_lists.ids(stale))

    def after_step(self) -> frozenset[int]:
        """The ids of the masters whose gradients another optimizer has yet to use."""
        masters = {other: {id(p) for p in params if isinstance(p, Master)} for other, params in self._common.items()}
        awaited = set().union(*(common - other._already_stepped for other, common in masters.items()))
        for other, common in masters.items():
            other._already_stepped -= common - awaited
        self._already_stepped = awaited
        return frozenset(awaited)
