"""Which tensors an optimizer updates: puts masters in place of half parameters, and keeps the pairs in step."""

from __future__ import annotations

from collections import defaultdict
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shim import kernels
from shim.core import bulk, masters
from shim.core.masters import Master
from shim.core.policy import HALVES


class Part(NamedTuple):
    """Tensors of one parameter group: masters with their `weights`, or parameters that are updated directly."""

    params: list[Tensor]
    weights: list[Tensor] | None


class StateByWeight(defaultdict[Any, Any]):
    """An optimizer's state, in which a half weight finds its master's entry."""

    def __missing__(self, key: Any) -> Any:
        master = masters.stand_in(key)
        return super().__missing__(key) if master is key else self[master]

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(key) or super().__contains__(masters.stand_in(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(key if super().__contains__(key) else masters.stand_in(key), default)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (self.default_factory,), None, None, iter(self.items())


def _weight_of(param: Tensor) -> Tensor | None:
    return param.weight() if isinstance(param, Master) else None


class Roster:
    """A picture of an optimizer's parameter groups. `matches` says whether it still holds."""

    def __init__(self, groups: list[dict[str, Any]], with_masters: bool) -> None:
        self.parts: list[list[Part]] = []
        self.masters: list[Tensor] = []
        self.weights: list[Tensor] = []
        self.direct: list[Tensor] = []
        seen: set[int] = set()
        for group in groups:
            if with_masters:
                group["params"][:] = map(masters.for_optimizer, group["params"])
            mastered, weights, direct = [], [], []
            for param in group["params"]:
                if id(param) in seen:
                    continue
                seen.add(id(param))
                if (weight := _weight_of(param)) is None:
                    direct.append(param)
                else:
                    mastered.append(param)
                    weights.append(weight)
            self.parts.append([part for part in (Part(mastered, weights), Part(direct, None)) if part.params])
            self.masters += mastered
            self.weights += weights
            self.direct += direct
        self._ids = self._identify(groups)
        self.has_repeats = len(seen) != sum(map(len, self._ids))
        self._with_masters = with_masters
        self._versions: list[int] = []  # empty until the first `follow`, which therefore compares every value
        self._trainable: list[bool] = []

    @staticmethod
    def _identify(groups: list[dict[str, Any]]) -> list[list[int]]:
        return [bulk.ids(group["params"]) for group in groups]

    def matches(self, groups: list[dict[str, Any]]) -> bool:
        if self._with_masters and not set(map(bulk.dtype_of, self.direct)).isdisjoint(HALVES):
            return False
        return self._ids == self._identify(groups)

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in chain(self.weights, self.direct)), torch.device("cpu"))

    def inherit(self, earlier: Roster) -> None:
        """Keep what an earlier picture knew of the weights that both have."""
        known = dict(
            zip(bulk.ids(earlier.weights), zip(earlier._versions, earlier._trainable, strict=True), strict=False)
        )
        if known:
            rows = [known.get(id(weight), (-1, False)) for weight in self.weights]
            self._versions, self._trainable = [row[0] for row in rows], [row[1] for row in rows]

    def follow(self, everything: bool = False) -> None:
        """Carry edits of the weights to the masters. An edit through `.data` shows only with `everything`."""
        versions, trainable = bulk.versions(self.weights), list(map(bulk.requires_grad, self.weights))
        if not everything and versions == self._versions and trainable == self._trainable:
            return
        everything = everything or not self._versions
        for i, (weight, master) in enumerate(zip(self.weights, self.masters, strict=True)):
            if everything or versions[i] != self._versions[i] or trainable[i] != self._trainable[i]:
                masters.follow(weight, master)
                master.requires_grad_(trainable[i])
        self._versions, self._trainable = versions, trainable

    def copy_down(self, rows: list[bool] | None = None) -> None:
        """Round the masters, or those marked in `rows`, into their weights."""
        if rows is None:
            kernels.copy(self.masters, self.weights)
        elif any(rows):
            kernels.copy(list(compress(self.masters, rows)), list(compress(self.weights, rows)))
        self._versions = bulk.versions(self.weights)
        self._trainable = self._trainable or list(map(bulk.requires_grad, self.weights))

    def copy_down_after_step(self, fused: bool) -> None:
        """Frozen weights are left alone: scripts maintain them through `.data`, as for a momentum encoder."""
        grads = bulk.grads(self.masters)
        if fused and len(bulk.where_present(grads)[0]) == len(grads):
            self.copy_down([])
            return
        rows = zip(self._trainable, grads, strict=True)
        self.copy_down([trainable if grad is None else not fused for trainable, grad in rows])
