"""Keeps each half weight and its master equal, both ways.

The rule: an edit of a master counts. An edit of a weight counts too, and overrides the master's in the elements that
it changes, unless it is taken back before the step. From the first pass on, an in-place edit through `weight.data`
leaves no sign, and counts only through `amp.weights_to_masters`.
"""

from __future__ import annotations

from itertools import compress, count
from operator import ne
from typing import Any, NamedTuple

from torch import Tensor

from shim import kernels
from shim.core import tensor_lists
from shim.core.weights import masters
from shim.core.weights.edit import Edit
from shim.core.weights.table import ParamTable


class WeightStamps(NamedTuple):
    """What shows, without a look at their values, that weights have been edited."""

    versions: list[int]
    addresses: list[int]

    @classmethod
    def of(cls, weights: list[Tensor]) -> WeightStamps:
        return cls(tensor_lists.versions(weights), list(map(Tensor.data_ptr, weights)))


class MasterSync:
    def __init__(self, table: ParamTable) -> None:
        self.started = False  #: there has been a pass
        self.has_moved = False  #: a master has followed its weight to another device or layout
        self._mid_step = False  # there has been a pass since the last step
        self.is_ahead_of_step = False  #: the weights hold edits of the masters that the script may take back
        self._weights: list[Tensor] = []
        self._edits: dict[int, Edit] = {}  # by the weight's id, as are the next two
        # If both sides of a pair were edited, only a copy of the weight tells which elements each changed. There is
        # one of every weight until the first step, and then of those that the last step found edited.
        self._given: dict[int, Tensor] = {}
        self._keep_given: set[int] = set()
        self.follow_table(table)

    def follow_table(self, table: ParamTable) -> None:
        """Go on with these pairs. Call `pull_weight_edits` first, since the stamps start afresh."""
        known = set(tensor_lists.ids(self._weights))
        self._weights, self._masters = table.weights, table.masters
        for weight, master in zip(self._weights, self._masters, strict=True):
            if id(weight) not in known:
                masters.follow(weight, master)
        self._edits = {key: edit for key, edit in self._edits.items() if key in table.trained_ids}
        self._stamps, self._trainable = WeightStamps.of(self._weights), tensor_lists.requiring_grad(self._weights)
        self._master_versions = tensor_lists.versions(self._masters)
        self._copy_given()

    def before_forward(self) -> None:
        """Note where edited weights stand. In mid-step, show the model the masters' edits: SAM perturbs those."""
        if not self.started or not self._weights or tensor_lists.capturing(self._weights[0].device):
            return
        if tensor_lists.versions(self._weights) != self._stamps.versions:
            self._look_at_edits()
        if self._mid_step and (versions := tensor_lists.versions(self._masters)) != self._master_versions:
            edited = map(ne, versions, self._master_versions)
            rows = [new and id(weight) not in self._edits for new, weight in zip(edited, self._weights, strict=True)]
            kernels.copy(list(compress(self._masters, rows)), list(compress(self._weights, rows)))
            self._master_versions, self.is_ahead_of_step, self._given = versions, True, {}

    def before_pass(self) -> None:
        """Note edits, and leave them for the step."""
        self._look_at_edits() if self.started else self.pull_weight_edits()
        if not self._mid_step:
            self._master_versions = tensor_lists.versions(self._masters)
        self.started = self._mid_step = True

    def _look_at_edits(self) -> None:
        self._find_edits()
        for edit in self._edits.values():
            edit.look()

    def pull_weight_edits(self, everything: bool = False, final: bool = False) -> None:
        """Carry edits to the masters. Only a `final` call, or one for `everything`, rules out taking them back."""
        self._follow_freezing()
        found = self._find_edits(everything or not self.started)
        if self.started and not (final or everything):
            for edit in self._edits.values():
                edit.apply_for_now()
        elif self._edits:
            for edit in self._edits.values():
                edit.reach = None if everything else edit.reach
                edit.apply()
            self._keep_given = set(found) if self._mid_step else set()
            self._edits = {}
            self._copy_given()

    def _find_edits(self, everything: bool = False) -> list[int]:
        """Open an `Edit` for each weight with new stamps. Returns their ids."""
        earlier, self._stamps = self._stamps, WeightStamps.of(self._weights)
        if not everything and self._stamps == earlier:
            return []
        differs = map(ne, zip(*self._stamps, strict=True), zip(*earlier, strict=True))
        found = []
        for row in range(len(self._weights)) if everything else compress(count(), differs):
            weight, master, key = self._weights[row], self._masters[row], id(self._weights[row])
            if not masters.is_alike(weight, master):
                self._edits.pop(key, None)
                self._given.pop(key, None)
                self.has_moved |= masters.follow(weight, master)
                continue
            found.append(key)
            if key not in self._edits:
                given = self._given.get(key)
                if given is None or tensor_lists.capturing(weight.device):  # a graph would outlive the copy
                    given = master.detach().to(weight.dtype)
                self._edits[key] = Edit(weight, master, given)
        return found

    def _follow_freezing(self) -> None:
        trainable = tensor_lists.requiring_grad(self._weights)
        if trainable != self._trainable:
            tensor_lists.exhaust(map(Tensor.requires_grad_, self._masters, trainable))
            self._trainable = trainable

    def copy_down(self) -> None:
        """Round every master into its weight."""
        self._copy_down(self._masters, self._weights)

    def after_update(self, grads: list[Any], fused: bool) -> None:
        """`grads` are the masters'. A `fused` update has already written the weights of those that had one.

        Frozen weights are left alone: scripts maintain them through `.data`, as for a momentum encoder.
        """
        rows = []
        if not fused or len(tensor_lists.drop_none_rows(grads)[0]) < len(grads):
            pairs = zip(self._trainable, grads, strict=True)
            rows = [trainable if grad is None else not fused for trainable, grad in pairs]
        self._copy_down(list(compress(self._masters, rows)), list(compress(self._weights, rows)))

    def after_step(self) -> None:
        if self.is_ahead_of_step:  # a skipped step has copied nothing down
            self.after_update([None] * len(self._masters), fused=False)
        self._mid_step, self.is_ahead_of_step, self._keep_given = False, False, set()

    def _copy_down(self, sources: list[Tensor], weights: list[Tensor]) -> None:
        if weights:
            kernels.copy(sources, weights)
        self._edits = {}
        self._copy_given()

    def _copy_given(self) -> None:
        self._given = {}
        if not self.started or (self._keep_given and not tensor_lists.capturing(self._weights[0].device)):
            kept = (weight for weight in self._weights if not self.started or id(weight) in self._keep_given)
            self._given = {id(weight): weight.detach().clone() for weight in kept}
