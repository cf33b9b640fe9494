"""The captures of one program for one shape of inputs, and which of them takes a call."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from shim.graphs.capture import Arena, Capture, Usage
from shim.graphs.choosing import Choice
from shim.graphs.gpu import Gpu
from shim.graphs.program import Program
from shim.graphs.trial import Traits, warm_up

_MOST_IN_FLIGHT = 16  # forwards with the same weights before a backward
_MOST_WEIGHT_SETS = 64
_COPIED = None  # in place of addresses: the captures that copy the weights in


class Arenas:
    """Shared by all the captures of a model, so that its memory follows the passes in flight and not the shapes."""

    def __init__(self) -> None:
        self._all: weakref.WeakValueDictionary[int, Arena] = weakref.WeakValueDictionary()

    def free(self, gpu: Gpu) -> Arena:
        place = gpu, gpu.current_stream()
        arena = next((a for a in self._all.values() if a.holder is None and a.place == place), None) or Arena(gpu)
        self._all[id(arena)] = arena
        return arena


class Plan:
    """A capture reads the weights where they lie, so each set of weights that keeps coming has its own.

    Weights that come only once, as DARTS's unrolled model does, are copied into a capture that serves them all.
    """

    def __init__(self, program: Program, choice: Choice, traits: Traits) -> None:
        self.program, self.choice, self.traits = program, choice, traits
        self._captures: dict[Hashable, list[Capture]] = {}
        self._seen: set[int] = set()  # hashes of addresses
        self._calls_with_strangers: set[int] = set()

    def key_for(self, args: Sequence[Any], model_call: int) -> Hashable:
        """The captures that may take this call."""
        addresses = self.program.addresses_of(args)
        if addresses in self._captures or not self._captures:
            return addresses
        if len(self._calls_with_strangers) <= 2:  # later, an address that returns is only the allocator's habit
            if hash(addresses) in self._seen and len(self._captures) < _MOST_WEIGHT_SETS:
                return addresses
            self._seen.add(hash(addresses))
            self._calls_with_strangers.add(model_call)
        return _COPIED

    def free_capture(self, key: Hashable) -> Capture | None:
        place = self.program.gpu, self.program.gpu.current_stream()
        return next((c for c in self._captures.get(key, ()) if c.arena.holder is None and c.arena.place == place), None)

    def has_room(self, key: Hashable) -> bool:
        return len(self._captures.get(key, ())) < _MOST_IN_FLIGHT

    def add_capture(self, key: Hashable, args: Sequence[Any], usage: Usage, arena: Arena) -> Capture:
        program, function = self.program, self.choice.function
        warm_up(program, function, args, usage)
        resident = () if key is _COPIED else program.state
        capture = Capture(program, function, args, resident, self.traits.written, usage, arena)
        self._captures.setdefault(key, []).append(capture)
        return capture
