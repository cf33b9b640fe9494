"""Which calls of a model are worth a trace, judged by the shapes of their inputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable

Shapes = tuple[tuple[int, ...], ...]


class Gate:
    """Lets through the calls whose shapes keep coming, so that a short last batch costs no trace."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Hashable, Shapes]] = deque(maxlen=16)
        self._decided: dict[Hashable, bool] = {}
        #: Tensors and dimensions that were seen to vary before the first trace, which can then leave them free.
        self.varying: list[tuple[int, int]] = []

    def admits(self, mode: Hashable, shapes: Shapes) -> bool:
        self.varying = []
        decided = self._decided.get(mode, self._decided.get((mode, shapes)))
        if decided is not None:
            return decided
        self._recent.append((mode, shapes))
        if self._recent.count((mode, shapes)) >= 3:
            self._decided[mode, shapes] = True
        elif len(seen := {other for same, other in self._recent if same == mode}) >= 4:
            self._decided[mode] = True
            places = [(i, dim) for i, shape in enumerate(shapes) for dim in range(len(shape))]
            self.varying = [(i, dim) for i, dim in places if len({other[i][dim : dim + 1] for other in seen}) > 1]
        else:
            return False
        return True

    def close(self, mode: Hashable, shapes: Hashable) -> None:
        self._decided[mode if mode in self._decided else (mode, shapes)] = False
