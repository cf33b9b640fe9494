"""Which tensors an optimizer updates: puts masters in place of half parameters, and keeps the pairs in step."""

from __future__ import annotations

from itertools import chain, compress
from operator import itemgetter, ne
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shim import kernels
from shim.core import bulk, masters
from shim.core.masters import Master
from shim.core.policy import HALVES
from shim.core.trial_edits import TrialEdits


class Part(NamedTuple):
    """Tensors of one parameter group: masters with their `weights`, or parameters that are updated directly."""

    params: list[Tensor]
    weights: list[Tensor] | None


class Signs(NamedTuple):
    """What shows, without a look at its values, that a weight has been changed."""

    versions: list[int]
    addresses: list[int]
    trainable: list[bool]


def _weight_of(param: Tensor) -> Tensor | None:
    return param.weight() if isinstance(param, Master) else None


class Roster:
    """A picture of an optimizer's parameter groups. `matches` says whether it still holds."""

    def __init__(self, groups: list[dict[str, Any]], with_masters: bool) -> None:
        self.parts: list[list[Part]] = []
        self.masters: list[Tensor] = []
        self.weights: list[Tensor] = []
        self.direct: list[Tensor] = []
        self.ids: set[int] = set()  #: of the masters and the direct parameters
        for group in groups:
            if with_masters:
                group["params"][:] = map(masters.for_optimizer, group["params"])
            mastered, weights, direct = [], [], []
            for param in group["params"]:
                if id(param) in self.ids:
                    continue
                self.ids.add(id(param))
                if (weight := _weight_of(param)) is None:
                    direct.append(param)
                else:
                    mastered.append(param)
                    weights.append(weight)
            self.parts.append([part for part in (Part(mastered, weights), Part(direct, None)) if part.params])
            self.masters += mastered
            self.weights += weights
            self.direct += direct
        self._params = [list(group["params"]) for group in groups]
        self.has_repeats = len(self.ids) != sum(map(len, self._params))
        self._with_masters = with_masters
        self._signs = self._read_signs()
        self._trials = TrialEdits()
        #: The weights as last seen, kept until the first pass so that edits through `.data` can be placed.
        self._snapshot: list[Tensor] | None = None

    def matches(self, groups: list[dict[str, Any]]) -> bool:
        if self._with_masters and not bulk.dtypes(self.direct).isdisjoint(HALVES):
            return False
        return len(groups) == len(self._params) and all(map(bulk.same, map(itemgetter("params"), groups), self._params))

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in chain(self.weights, self.direct)), torch.device("cpu"))

    def _read_signs(self) -> Signs:
        weights = self.weights
        return Signs(bulk.versions(weights), list(map(Tensor.data_ptr, weights)), bulk.requiring_grad(weights))

    def inherit(self, earlier: Roster | None, started: bool) -> None:
        """Bring up to date the masters that an `earlier` picture of this optimizer did not have."""
        known = set() if earlier is None else set(bulk.ids(earlier.weights))
        for weight, master in zip(self.weights, self.masters, strict=True):
            if id(weight) not in known:
                masters.follow(weight, master)
        if not started:
            self._take_snapshot()

    def drop_snapshot(self) -> None:
        self._snapshot = None

    def has_moved(self) -> bool:
        """Whether a weight is now on another device than its master, or has another shape or layout."""
        addresses = list(map(Tensor.data_ptr, self.weights))
        if addresses == self._signs.addresses:
            return False
        pairs = compress(zip(self.weights, self.masters, strict=True), map(ne, addresses, self._signs.addresses))
        return not all(masters.is_alike(weight, master) for weight, master in pairs)

    def note_freezing(self) -> None:
        trainable = bulk.requiring_grad(self.weights)
        if trainable != self._signs.trainable:
            bulk.exhaust(map(Tensor.requires_grad_, self.masters, trainable))
            self._signs = self._signs._replace(trainable=trainable)

    def follow(self, everything: bool = False, on_trial: bool = False) -> bool:
        """Carry edits of the weights to the masters. Returns whether any has changed its device or layout.

        After the first pass, an in-place edit through `.data` shows only with `everything`.
        Edits `on_trial` may yet be taken back.
        """
        self._trials.take_back()
        signs, moved = self._read_signs(), False
        everything = everything or self._snapshot is not None
        if not everything and signs == self._signs:
            return False
        changes = map(ne, zip(*signs, strict=True), zip(*self._signs, strict=True))
        for i, changed in enumerate(changes):
            if changed and on_trial:
                self._trials.note(self.weights[i], self.masters[i])
            if everything or changed:
                moved |= masters.follow(self.weights[i], self.masters[i], self._snapshot[i] if self._snapshot else None)
        if self._snapshot:
            self._take_snapshot()
        self._signs = signs
        return moved

    def copy_down(self) -> None:
        """Round every master into its weight."""
        self._copy_down(self.masters, self.weights)

    def copy_down_after_step(self, grads: list[Any], fused: bool) -> None:
        """`grads` are the masters'. A `fused` step has already written the weights of those that had one.

        Frozen weights are left alone: scripts maintain them through `.data`, as for a momentum encoder.
        """
        rows = []
        if not fused or len(bulk.where_present(grads)[0]) < len(grads):
            pairs = zip(self._signs.trainable, grads, strict=True)
            rows = [trainable if grad is None else not fused for trainable, grad in pairs]
        self._copy_down(list(compress(self.masters, rows)), list(compress(self.weights, rows)))

    def _copy_down(self, sources: list[Tensor], weights: list[Tensor]) -> None:
        if weights:
            kernels.copy(sources, weights)
        self._trials.forget()
        self._signs = self._signs._replace(versions=bulk.versions(self.weights))
        if self._snapshot:
            self._take_snapshot()

    def _take_snapshot(self) -> None:
        self._snapshot = [weight.detach().clone() for weight in self.weights]
