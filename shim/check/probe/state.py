"""Pictures of what no optimizer owns: buffers, frozen weights, EMA copies, tensors that are trained by hand."""

from __future__ import annotations

import weakref
from collections.abc import Sequence

from torch import Tensor

from shim.check.probe.census import Census, Found
from shim.check.probe.sketch import elements, local_part, sketches
from shim.check.trace import Kept, State, Table
from shim.core.policy import HALVES

_LARGEST_STRANGER = 2**20  # elements. A larger tensor that is like no weight is most likely the data set.


def _memory(tensor: Tensor) -> tuple[int, int]:
    local = local_part(tensor)
    return local.data_ptr(), local.numel()


class StateWatcher:
    """Tells state from passing values: a name must keep its tensor, unless that is a model's or a copy of a weight."""

    def __init__(self) -> None:
        self._first_seen: dict[str, weakref.ref[Tensor]] = {}
        self._copies: set[str] = set()

    def picture(self, clock: int, census: Census, owned: Sequence[Tensor]) -> State:
        shapes = {weight.shape for weight in owned if weight.numel() > 1}
        shapes.add((sum(weight.numel() for weight in owned),))  # type: ignore[arg-type]
        taken = set(map(_memory, owned))
        chosen: dict[str, Found] = {}
        kept = {}
        for name, found in census.tensors.items():
            tensor = found.tensor
            is_vital = found.registered or tensor.requires_grad or tensor.shape in shapes
            if _memory(tensor) in taken or not (is_vital or 1 < tensor.numel() <= _LARGEST_STRANGER):
                continue
            taken.add(_memory(tensor))
            if name not in self._first_seen:
                self._first_seen[name] = weakref.ref(tensor)
                if not found.registered and found.owner != name and _copies_a_weight(tensor, owned):
                    self._copies.add(name)
            if found.registered or name in self._copies or self._first_seen[name]() is tensor:
                chosen[name] = found
                kept[name] = Kept(found.owner, tensor.numel(), tensor.dtype in HALVES, is_vital)
        values = sketches((found.tensor for found in chosen.values()), stack=False)  # the list varies between pictures
        return State(clock, Table(tuple(chosen), values), kept)


def _copies_a_weight(tensor: Tensor, weights: Sequence[Tensor]) -> bool:
    def head(of: Tensor) -> Tensor:
        return elements(of)[:64].to("cpu").double()

    alike = (head(weight) for weight in weights if weight.shape == tensor.shape)
    return any((head(tensor) - other).norm() <= 0.2 * other.norm() for other in alike)
