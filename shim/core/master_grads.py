"""The gradients of one optimizer's masters, from unscaling until the step.

Most scripts never look at them. So they stay hidden in a list here, which spares the host several visits to every
tensor, keeps the norms found when unscaling valid, and lets clipping wait for the optimizer's kernel. The first use
of any master's `.grad` puts them all in place, and from then on they are ordinary gradients.
"""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from shim import kernels
from shim.core import bulk, masters
from shim.core.pool import GradientPool
from shim.core.unscaling import unscale


class MasterGrads:
    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._pool = GradientPool()
        self._hidden: list[Tensor | None] | None = None  # parallel to the masters
        self._watching = False
        #: Whether to hide the next step's gradients. Not while the script is known to read them.
        self.worth_hiding = True
        #: Each hidden gradient's squared norm, for as long as that is certain.
        self.norms: Tensor | None = None
        #: What clipping still has to multiply the hidden gradients by.
        self.factor: Tensor | None = None

    @property
    def hidden(self) -> bool:
        """Hidden gradients are always dense."""
        return self._hidden is not None

    def read(self) -> list[Any]:
        """Each master's gradient or None, for shim's own use: it reveals nothing, and `factor` may be pending."""
        if not self._watching:
            return bulk.grads(self._params)
        return self._hidden or [None] * len(self._params)

    def hide(self) -> None:
        """Before a pass: watch the masters, if that pays and none has a gradient."""
        if self.worth_hiding and not self._watching and self._params and not bulk.any_present(self.read()):
            masters.watch(self._params, weakref.WeakMethod(self.reveal))
            self._watching = True

    def reveal(self) -> None:
        """Someone is about to read or write the gradients."""
        self.worth_hiding = False
        if self._watching:
            self._apply_factor()
            hidden, self._hidden, self.norms, self._watching = self._hidden, None, None, False
            masters.watch(self._params, None)
            if hidden is not None:
                self._pool.private = False
                bulk.set_grads(self._params, hidden)

    def accumulate(self, targets: list[Tensor], grads: list[Any], scale: Tensor, flag: Tensor) -> None:
        """Add a pass's scaled half gradients, some of which may be None, to these masters."""
        if self._watching and not bulk.same(targets, self._params):
            self.reveal()
        self._apply_factor()
        before = self.read() if self._watching else bulk.grads(targets)
        fresh, rows, earlier = bulk.where_present(grads, targets, before)
        if not fresh:
            return
        results, norms = unscale(rows, fresh, earlier, scale, flag, self._pool.lend)
        if norms is None:  # sparse, or part of a graph
            self.reveal()
        if not self._watching:
            self._pool.private = False
            bulk.set_grads(rows, results)
        elif len(fresh) == len(grads):
            self._hidden, self.norms = list(results), norms
        else:
            new = iter(results)
            self._hidden = [old if grad is None else next(new) for grad, old in zip(grads, before, strict=True)]
            self.norms = norms if len(bulk.where_present(self._hidden)[0]) == len(fresh) else None

    def _apply_factor(self) -> None:
        factor, self.factor = self.factor, None
        if factor is not None:
            kernels.multiply(bulk.where_present(self.read())[0], factor)

    def clear(self, keep: frozenset[int] = frozenset()) -> None:
        """Drop the gradients, but for the masters whose ids are in `keep`."""
        if keep:
            self.reveal()
        if not self._watching:
            bulk.clear_grads((p for p in self._params if id(p) not in keep) if keep else self._params)
        self._hidden = self.norms = self.factor = None
        self._pool.reclaim()
