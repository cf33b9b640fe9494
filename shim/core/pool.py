"""Tensors for the masters' gradients, reused from step to step.

Making and freeing a tensor costs the host microseconds, which is most of a step for a model of many small ones.
Large ones give their memory back after each step, so the forward pass never pays for it.
"""

from __future__ import annotations

import sys

import torch
from torch import Tensor, UntypedStorage

from shim.core import bulk, recording
from shim.torch_private.tensors import storage_handle, storage_use_count, use_count

_LARGE = 1 << 18  # bytes


class GradientPool:
    def __init__(self) -> None:
        self._forget()

    def _forget(self) -> None:
        self._owners: list[Tensor] = []
        self._tensors: list[Tensor] = []
        self._storages: list[UntypedStorage] = []
        self._handles: list[int] = []
        self._large: list[UntypedStorage] = []
        self._sizes: list[int] = []
        self._at_rest = (0, 0, 0)
        self._lent = False
        #: Whether the script has had no way to the tensors that are lent. Whoever hands them on must clear this.
        self.private = False

    def _references(self) -> tuple[int, int, int]:
        return (
            sum(map(sys.getrefcount, self._tensors)),
            sum(map(use_count, self._tensors)),
            sum(map(storage_use_count, self._handles)),
        )

    def lend(self, masters: list[Tensor]) -> list[Tensor]:
        """An uninitialized tensor like each master."""
        device = masters[0].device
        if device.type not in ("cpu", "cuda") or recording.capturing(device):  # a graph must own what it writes
            return list(map(torch.empty_like, masters))
        self.private = False  # if any are still lent, they are in use
        self.reclaim()
        if bulk.same(masters, self._owners):
            bulk.exhaust(map(UntypedStorage.resize_, self._large, self._sizes))
        else:
            self._forget()
            self._tensors = list(map(torch.empty_like, masters))
            self._storages = [tensor.untyped_storage() for tensor in self._tensors]
            self._handles = list(map(storage_handle, self._storages))
            self._large = [storage for storage in self._storages if storage.nbytes() >= _LARGE]
            self._sizes = [storage.nbytes() for storage in self._large]
            self._at_rest = self._references()
            self._owners = list(masters)
        self._lent = self.private = True
        return list(self._tensors)

    def reclaim(self) -> None:
        """Take the tensors back. If anything still refers to one, they are its to keep."""
        if not self._lent:
            return
        self._lent = False
        if self.private or (self._references() == self._at_rest and all(map(UntypedStorage.resizable, self._large))):
            for storage in self._large:
                storage.resize_(0)
        else:
            self._forget()
