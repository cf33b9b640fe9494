"""The gradients of one optimizer's masters, from unscaling until the step.

Most scripts never look at them. So they stay hidden in a list here, which spares the host several visits to every
tensor, keeps the norms found when unscaling valid, and lets clipping wait for the optimizer's kernel. The first use
of any master's `.grad` puts them all in place, and from then on they are ordinary gradients.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from shim import kernels
from shim.core import tensor_lists
from shim.core.grads.buffers import MasterGradBuffers
from shim.core.grads.unscale import unscale
from shim.core.weights import masters


def _like(tensors: list[Tensor]) -> list[Tensor]:
    return list(map(torch.empty_like, tensors))


class MasterGrads:
    """The float32 gradients of some masters: hidden in here, or in each master's `.grad`."""

    def __init__(self, params: list[Tensor]) -> None:
        self._params = params
        self._buffers = MasterGradBuffers()
        self._hidden: list[Tensor | None] | None = None  # parallel to the masters
        self._watching = False
        #: Whether to hide the next step's gradients. Not while the script is known to read them.
        self.worth_hiding = True
        #: Each hidden gradient's squared norm, for as long as that is certain.
        self.norms: Tensor | None = None
        #: What clipping still has to multiply the hidden gradients by.
        self.pending_clip: Tensor | None = None

    @property
    def hidden(self) -> bool:
        """Hidden gradients are always dense."""
        return self._hidden is not None

    def read(self) -> list[Any]:
        """Each master's gradient or None, for shim's own use: it reveals nothing, and a clip may be pending."""
        if not self._watching:
            return tensor_lists.grads(self._params)
        return self._hidden or [None] * len(self._params)

    def hide(self) -> None:
        """Before a pass: watch the masters, if that pays and none has a gradient."""
        if self.worth_hiding and not self._watching and self._params and not tensor_lists.any_present(self.read()):
            masters.watch(self._params, weakref.WeakMethod(self.reveal))
            self._watching = True

    def reveal(self) -> None:
        """Someone is about to read or write the gradients."""
        self.worth_hiding = False
        if self._watching:
            self._apply_clip()
            hidden, self._hidden, self.norms, self._watching = self._hidden, None, None, False
            masters.watch(self._params, None)
            if hidden is not None:
                self._buffers.give_away()
                tensor_lists.set_grads(self._params, hidden)

    def accumulate(self, targets: list[Tensor], grads: list[Any], scale: Tensor, flag: Tensor) -> None:
        """Add a pass's scaled half gradients, some of which may be None, to these masters."""
        if self._watching and not tensor_lists.same_objects(targets, self._params):
            self.reveal()
        self._apply_clip()
        before = self.read() if self._watching else tensor_lists.grads(targets)
        fresh, rows, earlier = tensor_lists.drop_none_rows(grads, targets, before)
        if not fresh:
            return
        allocate = self._buffers.lend if self._watching else _like
        results, norms = unscale(rows, fresh, earlier, scale, flag, allocate)
        if norms is None:  # sparse, or part of a graph
            self.reveal()
        if not self._watching:
            self._buffers.give_away()
            tensor_lists.set_grads(rows, results)
        elif len(fresh) == len(grads):
            self._hidden, self.norms = list(results), norms
        else:
            new = iter(results)
            self._hidden = [old if grad is None else next(new) for grad, old in zip(grads, before, strict=True)]
            self.norms = norms if len(tensor_lists.drop_none_rows(self._hidden)[0]) == len(fresh) else None

    def clip(self, factor: Tensor) -> None:
        """Multiply the hidden gradients, or leave that to the extension's update, which gets it for free."""
        self.norms, self.pending_clip = None, factor
        if not kernels.is_native(factor.device):
            self._apply_clip()

    def _apply_clip(self) -> None:
        factor, self.pending_clip = self.pending_clip, None
        if factor is not None:
            kernels.multiply(tensor_lists.drop_none_rows(self.read())[0], factor)

    def clear(self, keep: frozenset[int] = frozenset()) -> None:
        """Drop the gradients, but for the masters whose ids are in `keep`."""
        if keep:
            self.reveal()
        if not self._watching:
            tensor_lists.clear_grads((p for p in self._params if id(p) not in keep) if keep else self._params)
        self._hidden = self.norms = self.pending_clip = None
        self._buffers.reclaim()
