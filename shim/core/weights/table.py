"""Which tensors an optimizer updates, with masters put in place of its half parameters."""

from __future__ import annotations

from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shim.core import tensor_lists
from shim.core.policy import HALVES
from shim.core.weights import masters


class Part(NamedTuple):
    """Tensors of one parameter group: masters with their `weights`, or plain parameters."""

    params: list[Tensor]
    weights: list[Tensor] | None


class ParamTable:
    """A picture of an optimizer's parameter groups, which never changes. `matches` says whether it still holds."""

    def __init__(self, groups: list[dict[str, Any]], with_masters: bool) -> None:
        self.parts: list[list[Part]] = []  #: by group
        self.masters: list[Tensor] = []
        self.weights: list[Tensor] = []  #: the masters' half weights, in the same order
        self.plain: list[Tensor] = []  #: parameters that are updated as they are
        self.updated_ids: set[int] = set()  #: of the masters and the plain parameters
        for group in groups:
            if with_masters:
                group["params"][:] = map(masters.for_optimizer, group["params"])
            mastered, weights, plain = [], [], []
            for param in group["params"]:
                if id(param) in self.updated_ids:
                    continue
                self.updated_ids.add(id(param))
                if (weight := masters.weight_of(param)) is param:
                    plain.append(param)
                else:
                    mastered.append(param)
                    weights.append(weight)
            self.parts.append([part for part in (Part(mastered, weights), Part(plain, None)) if part.params])
            self.masters += mastered
            self.weights += weights
            self.plain += plain
        self.trained = self.weights + self.plain  #: what backward gives gradients to
        self.trained_ids = set(tensor_lists.ids(self.trained))
        self._params = [list(group["params"]) for group in groups]
        self.has_repeats = len(self.updated_ids) != sum(map(len, self._params))
        self._with_masters = with_masters

    def matches(self, groups: list[dict[str, Any]]) -> bool:
        if self._with_masters and not tensor_lists.dtypes(self.plain).isdisjoint(HALVES):
            return False
        return len(groups) == len(self._params) and all(
            map(tensor_lists.same_objects, map(itemgetter("params"), groups), self._params)
        )

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in chain(self.weights, self.plain)), torch.device("cpu"))
