"""The gradients of one optimizer's masters, from unscaling until the step."""

from __future__ import annotations

from torch import Tensor

from shim import kernels
from shim.core import bulk, masters
from shim.core.pool import GradientPool
from shim.core.unscaling import unscale_into


class MasterGrads:
    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._pool = GradientPool()
        self._unseen = False  # nothing outside shim has had hold of the present gradients
        #: Each gradient's squared norm, for as long as that is certain.
        self.norms: Tensor | None = None
        #: What clipping still has to multiply the gradients by. The optimizer's kernel does it, or `reveal`.
        self.factor: Tensor | None = None

    def accumulate(self, targets: list[Tensor], grads: list[Tensor], scale: Tensor, flag: Tensor) -> None:
        """Add a pass's scaled half gradients to these masters."""
        self._apply_factor()
        self.norms = None
        had = len(bulk.present_grads(self._params))
        earlier = bulk.grads(targets) if had else [None] * len(targets)
        norms = unscale_into(targets, grads, earlier, scale, flag, self._pool.lend)
        if not had:
            self._unseen = True
            masters.watch(self.reveal)
        if self._unseen and (not had or had == len(bulk.where_present(earlier)[0])):
            self.norms = norms

    def reveal(self) -> None:
        """Someone is about to read or write the gradients."""
        self._unseen, self.norms = False, None
        self._apply_factor()

    def _apply_factor(self) -> None:
        factor, self.factor = self.factor, None
        if factor is not None:
            kernels.multiply(bulk.present_grads(self._params), factor)

    def clear(self, keep: frozenset[int] = frozenset()) -> None:
        """Drop the gradients, but for the masters whose ids are in `keep`."""
        self._unseen, self.norms, self.factor = False, None, None
        bulk.clear_grads((p for p in self._params if id(p) not in keep) if keep else self._params)
        self._pool.reclaim()
