"""Tells, without a look at their values, which gradients a script has touched."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from shim.core import tensor_lists


class GradStamps:
    """Holds no gradient, since that would keep its memory through the next forward pass."""

    def __init__(self, params: list[Tensor], grads: list[Any] | None = None) -> None:
        """A caller that has just read the parameters' gradients passes them."""
        self.watched = params
        present, self.owners = tensor_lists.drop_none_rows(grads or tensor_lists.grads(params), params)
        self._stamps = tensor_lists.ids(present), tensor_lists.versions(present)

    def changes(self) -> tuple[list[Tensor], list[Tensor]]:
        """The parameters whose gradient is gone, and those whose gradient is new or was written to."""
        now = GradStamps(self.watched)
        if now._stamps == self._stamps and tensor_lists.same_objects(now.owners, self.owners):
            return [], []
        before = dict(zip(tensor_lists.ids(self.owners), zip(*self._stamps, strict=True), strict=True))
        stamps = zip(now.owners, zip(*now._stamps, strict=True), strict=True)
        written = [param for param, stamp in stamps if before.pop(id(param), None) != stamp]
        return [param for param in self.owners if id(param) in before], written
