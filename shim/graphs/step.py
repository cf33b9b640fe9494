"""`amp.capture`: which calls of a training step run eagerly, and which graph replays the others."""

from __future__ import annotations

import functools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from shim.core import events
from shim.core.nested.walk import map_tensors
from shim.core.policy import OptionError
from shim.graphs import gpu
from shim.graphs.step_graph import Arguments, StepGraph, call_with

_MANY_VALUES = 8  # of one number among the arguments
_FEW_REPLAYS = 8  # a graph that is outdated so soon has not paid for itself
_MOST_GRAPHS = 64


class CapturedStep:
    """Each call is one step: eager at first, then replayed. See `shim.capture`."""

    def __init__(self, function: Callable[..., Any], warmup: int) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._warmup = function, warmup
        self._own = _Graphs(warmup)
        self._of_instances: dict[int, _Graphs] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._own.step(self._function, args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        """As a method, it has graphs for each instance. They are kept here, so that the instance can be copied."""
        if instance is None or not hasattr(self._function, "__get__"):
            return self
        if id(instance) not in self._of_instances:
            weakref.finalize(instance, self._of_instances.pop, id(instance)).atexit = False
            self._of_instances[id(instance)] = _Graphs(self._warmup)
        graphs, method = self._of_instances[id(instance)], self._function.__get__(instance, owner)
        return functools.wraps(method)(lambda *args, **kwargs: graphs.step(method, args, kwargs))


class _Graphs:
    """One step's graphs, by the shapes and constants among its arguments."""

    def __init__(self, warmup: int) -> None:
        self._warmup = warmup
        self._eager_calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, StepGraph] = {}
        self._numbers: defaultdict[int | str, set[float]] = defaultdict(set)
        self._short_lived = 0

    def step(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        arguments: Arguments = {**dict(enumerate(args)), **dict(sorted(kwargs.items()))}
        key = tuple([(place, _signature(value)) for place, value in arguments.items()])
        if key in self._graphs and (change := self._graphs[key].change()):
            self._start_over(key, change)
        if key not in self._graphs:
            device = _gpu_of(arguments)
            self._watch_numbers(arguments)
            if self._eager_calls[key] < self._warmup:
                self._eager_calls[key] += 1
                with device.side_stream():
                    return map_tensors(call_with(function, arguments), Tensor.detach)
            if len(self._graphs) >= _MOST_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = StepGraph(function, arguments, device)
        return self._graphs[key].replay(arguments)

    def _start_over(self, key: Hashable, change: str) -> None:
        self._short_lived = self._short_lived + 1 if self._graphs[key].replays < _FEW_REPLAYS else 0
        for stale in [other for other, graph in self._graphs.items() if other == key or graph.change()]:
            del self._graphs[stale], self._eager_calls[stale]
        if self._short_lived == 3:
            events.warn_at_caller(
                f"amp.capture keeps starting over, because {change} keeps being replaced. Keep such a value in one "
                "CUDA tensor, and change that in place with copy_ or fill_."
            )

    def _watch_numbers(self, arguments: Arguments) -> None:
        for place, value in arguments.items():
            if isinstance(value, int | float) and len(seen := self._numbers[place]) < _MANY_VALUES:
                seen.add(value)
                if len(seen) == _MANY_VALUES:
                    events.warn_at_caller(
                        f"Argument {place + 1 if isinstance(place, int) else repr(place)} of a captured step has had "
                        f"{_MANY_VALUES} values, and amp.capture needs a warm-up and a graph for each. Pass it as a "
                        "CUDA tensor, which one graph serves."
                    )


def _gpu_of(arguments: Arguments) -> gpu.Gpu:
    devices = (value.device for value in arguments.values() if isinstance(value, Tensor))
    found = gpu.of(next(devices, None) or torch.device("cuda", torch.cuda.current_device()))
    assert found is not None
    return found


def _signature(arg: Any) -> tuple[Any, ...]:
    if isinstance(arg, Tensor) and gpu.of(arg.device):
        return arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad
    if arg is None or isinstance(arg, int | float | str):
        return type(arg), arg
    got = f"a tensor on {arg.device}" if isinstance(arg, Tensor) else f"a {type(arg).__name__}"
    raise OptionError(
        f"A captured step takes CUDA tensors and constants, but got {got}. Pass each tensor as an argument of its own, "
        "already on the GPU, or use amp.capture(step, enabled=False)."
    )
