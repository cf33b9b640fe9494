"""Tensors for the masters' gradients, reused from step to step for as long as the script has never seen them.

Making and freeing a tensor costs the host microseconds, which is most of a step for a model of many small ones.
Large ones are made anew for each step, so that the forward pass never pays for their memory.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shim.core import tensor_lists

_LARGE = 1 << 18  # bytes


class MasterGradBuffers:
    def __init__(self) -> None:
        self.give_away()

    def give_away(self) -> None:
        """The script can reach the tensors that were lent, so they are never used again."""
        self._masters: list[Tensor] = []
        self._small: list[Tensor] = []  # parallel to the masters, which stand in the rows of large ones
        self._large_rows: list[int] = []
        self._lent = False

    def lend(self, masters: list[Tensor]) -> list[Tensor]:
        """An uninitialized tensor like each master, until `reclaim`."""
        if self._lent or tensor_lists.capturing(masters[0].device):  # a graph must own what it writes
            return list(map(torch.empty_like, masters))
        if not tensor_lists.same_objects(masters, self._masters):
            self._masters = list(masters)
            self._large_rows = [row for row, master in enumerate(masters) if master.nbytes >= _LARGE]
            self._small = [master if master.nbytes >= _LARGE else torch.empty_like(master) for master in masters]
        self._lent, tensors = True, list(self._small)
        for row in self._large_rows:
            tensors[row] = torch.empty_like(masters[row])
        return tensors

    def reclaim(self) -> None:
        self._lent = False
