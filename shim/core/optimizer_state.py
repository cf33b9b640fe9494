"""An optimizer's `state`, filed under the masters, in which a half weight finds its master's entry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from shim.core.masters import stand_in


class StateByWeight(defaultdict[Any, Any]):
    """Looking up a master runs none of this code."""

    def __missing__(self, key: Any) -> Any:
        master = stand_in(key)
        return super().__missing__(key) if master is key else self[master]

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(stand_in(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(stand_in(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(stand_in(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(stand_in(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(stand_in(key), *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(stand_in(key), default)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (self.default_factory,), None, None, iter(self.items())


def adopt(owners: Iterable[Any]) -> None:
    """Convert the state of an optimizer and its wrappers. Those that shared one still do."""
    adopted: dict[int, StateByWeight] = {}
    for owner in owners:
        state = vars(owner).get("state")
        if not isinstance(state, dict):
            continue
        for key in [key for key in state if stand_in(key) is not key]:
            state[stand_in(key)] = dict.pop(state, key)
        if type(state) is defaultdict:
            owner.state = adopted.setdefault(id(state), StateByWeight(state.default_factory, state))
