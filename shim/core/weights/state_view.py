"""An optimizer's `state`, filed under the masters, in which a half weight finds its master's entry."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from shim.core.weights.masters import master_of, weight_of


class StateByWeight(defaultdict[Any, Any]):
    """Looking up a master runs none of this code."""

    def __missing__(self, key: Any) -> Any:
        master = master_of(key)
        return super().__missing__(key) if master is key else self[master]

    def __contains__(self, key: Any) -> bool:
        return super().__contains__(master_of(key))

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(master_of(key), value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(master_of(key))

    def get(self, key: Any, default: Any = None) -> Any:
        return super().get(master_of(key), default)

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(master_of(key), *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        return super().setdefault(master_of(key), default)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (self.default_factory,), None, None, iter(self.items())


def adopt(owners: Iterable[Any]) -> None:
    """Convert the state of an optimizer and its wrappers. Those that shared one still do."""
    adopted: dict[int, StateByWeight] = {}
    for owner in owners:
        state = vars(owner).get("state")
        if not isinstance(state, dict):
            continue
        for key in [key for key in state if master_of(key) is not key]:
            state[master_of(key)] = dict.pop(state, key)
        if type(state) is defaultdict:
            owner.state = adopted.setdefault(id(state), StateByWeight(state.default_factory, state))


def release(owners: Iterable[Any]) -> None:
    """Undo `adopt`: file the state under the weights again."""
    released: dict[int, Any] = {}
    for owner, state in [(owner, vars(owner).get("state")) for owner in owners]:
        if isinstance(state, dict) and id(state) not in released:
            entries = {weight_of(key): entry for key, entry in state.items()}
            plain = defaultdict(state.default_factory) if isinstance(state, StateByWeight) else state
            state.clear()
            plain.update(entries)
            released[id(state)] = plain
        if isinstance(state, dict):
            owner.state = released[id(state)]
