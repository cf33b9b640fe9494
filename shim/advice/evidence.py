"""What the warnings share: cheap signs that a gradient was touched, and answers from a GPU without a wait."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from itertools import compress

import torch
from torch import Tensor

from shim.core import session, tensor_lists
from shim.core.replicas import shards


def is_audit(count: int, device: torch.device) -> bool:
    """Looking at values costs time, so it is done on occasions 1, 2, 4, 8 and so on. `count` starts at 0."""
    return count & (count + 1) == 0 and not tensor_lists.capturing(device)


def checksums(tensors: list[Tensor]) -> Tensor:
    """One number for each tensor, which is zero only for zeros, and which nearly any edit changes."""
    return tensor_lists.squared_norms(shards.local(tensors)).nan_to_num(math.inf, math.inf)


def names(params: Iterable[Tensor]) -> str:
    known = {id(p): name for model in session.current.models for name, p in model.named_parameters()}
    found = [known.get(id(p), f"a tensor of shape {tuple(p.shape)}") for p in {id(p): p for p in params}.values()]
    return ", ".join(found[:8]) + (f" and {len(found) - 8} more" if len(found) > 8 else "")


class Sighting:
    """The gradients of some parameters at one moment. It keeps none of them alive."""

    def __init__(self, params: list[Tensor]) -> None:
        self.params = params
        grads, self.owners = tensor_lists.drop_none_rows(tensor_lists.grads(params), params)
        self._grads, self._versions = list(map(weakref.ref, grads)), tensor_lists.versions(grads)

    def changes(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters whose gradient is gone, and those whose gradient is new or was written to."""
        grads, owners = tensor_lists.drop_none_rows(tensor_lists.grads(self.params), self.params)
        earlier, versions = [reference() for reference in self._grads], tensor_lists.versions(grads)
        if versions == self._versions and tensor_lists.same_objects(grads, earlier):
            return [], []
        intact = set(zip(tensor_lists.ids(earlier), self._versions, strict=True))
        rows = zip(owners, grads, versions, strict=True)
        written = [param for param, grad, version in rows if (id(grad), version) not in intact]
        return [param for param in self.owners if param.grad is None], written


class Answer:
    """Which of some parameters a mask on the device picks. From a GPU that arrives a little later."""

    def __init__(self, params: list[Tensor], mask: Tensor) -> None:
        self._params, self._device = params, mask.device
        self._mask = mask.to("cpu", non_blocking=mask.is_cuda)
        self._arrival = torch.cuda.current_stream(mask.device).record_event() if mask.is_cuda else None

    def has_arrived(self) -> bool:
        return self._arrival is None or (not tensor_lists.capturing(self._device) and self._arrival.query())

    def picked(self) -> list[Tensor]:
        return list(compress(self._params, self._mask.tolist()))
