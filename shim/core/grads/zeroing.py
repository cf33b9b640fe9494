"""`model.zero_grad()` reaches only the half gradients. Between two passes it must drop the masters' as well."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shim.core import tensor_lists
from shim.core.grads.master_grads import MasterGrads
from shim.core.grads.stamps import GradStamps
from shim.core.weights.table import ParamTable


def _zeroed_in_place(grads: list[Tensor]) -> bool:
    """Waits for the device. A multiplication, as in clipping, leaves some values, or else negative zeros."""
    if tensor_lists.capturing(grads[0].device) or tensor_lists.squared_norms(grads).any():
        return False
    return not any(grad.signbit().any() for grad in grads if not grad.is_sparse)


class Zeroing:
    """Watches one optimizer's half gradients, from a pass until the step."""

    def __init__(self) -> None:
        self._stamps: GradStamps | None = None
        self._one_stands_for_all = False

    @property
    def awaits_step(self) -> bool:
        """Whether the masters have gradients from a pass."""
        return self._stamps is not None

    def after_pass(self, table: ParamTable, master_grads: MasterGrads, grads: list[Any] | None) -> None:
        """`grads` are those of all the table's weights, if the caller has just read them."""
        if not table.weights:
            return
        self._stamps, self._one_stands_for_all = GradStamps(table.weights, grads), False
        if len(self._stamps.owners) < len(table.weights):
            # Where only an earlier pass gave a gradient, leave zeros, so that `model.zero_grad()` shows there too.
            owners = tensor_lists.drop_none_rows(master_grads.read(), table.weights)[1]
            if len(owners) > len(self._stamps.owners):
                self._leave_zeros([weight for weight in owners if weight.grad is None])

    def after_failed_pass(self) -> None:
        """The half gradients are gone, and memory may be short: one small one has to stand for them all."""
        if self._stamps is not None and not tensor_lists.present_grads(self._stamps.watched):
            self._one_stands_for_all = True
            self._leave_zeros([min(self._stamps.watched, key=Tensor.numel)])
        else:
            self.accept()

    def _leave_zeros(self, weights: list[Tensor]) -> None:
        tensor_lists.set_grads(weights, map(torch.zeros_like, weights))
        self.accept()

    def accept(self) -> None:
        """Whatever has happened to the half gradients since the last look was no zeroing."""
        if self._stamps is not None:
            self._stamps = GradStamps(self._stamps.watched)

    def forget_pass(self) -> None:
        self._stamps = None

    def given_up(self) -> list[Tensor]:
        """The weights whose gradients the script has zeroed or dropped since the last look."""
        if self._stamps is None:
            return []
        gone, written = self._stamps.changes()
        if written and _zeroed_in_place(tensor_lists.grads(written)):
            gone += written
        return self._stamps.watched if gone and self._one_stands_for_all else gone
