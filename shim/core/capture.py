"""A whole training step as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from shim.core import attach, bulk, recording, stock
from shim.core.containers import map_tensors
from shim.core.policy import OptionError
from shim.torch_private.optim import note_step

# Options that decide which kernels run, so that a graph holds only while they stay on or off.
_STRUCTURAL = ("momentum", "dampening", "weight_decay", *stock.UNCOVERED)


def _fingerprint(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """What a graph has baked in: the objects whose memory it uses, and the choices that were made."""
    objects: list[Any] = [optimizer.state]
    choices: list[Any] = []
    for group in optimizer.param_groups:
        objects += [group, *group["params"], *(value for value in group.values() if isinstance(value, Tensor))]
        choices.append([isinstance(value := group.get(name), Tensor) or bool(value) for name in _STRUCTURAL])
        choices.append(list(map(bulk.requires_grad, group["params"])))
    if binding := attach.find(optimizer):
        objects += [tensor for scaler in binding.scalers for tensor in (scaler.scale, scaler.overflow)]
        choices.append([(scaler.settings, scaler.fixed == 1) for scaler in binding.scalers])
    return objects, [*choices, bulk.ids(objects)]


class _Graph:
    """The step for one set of input shapes."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], stream: torch.cuda.Stream) -> None:
        self._inputs = [
            arg.detach().clone().requires_grad_(arg.requires_grad) if _is_input(arg) else arg for arg in args
        ]
        self._recording = recording.Recording(stream.device)
        self._graph = torch.cuda.CUDAGraph()
        with recording.into(self._recording), torch.cuda.graph(self._graph, stream=stream):
            self._outputs = map_tensors(function(*self._inputs), Tensor.detach)
        self._optimizers = list(self._recording.optimizers.values())
        self._bindings = [binding for binding in map(attach.find, self._optimizers) if binding]
        self._fingerprints = list(map(_fingerprint, self._optimizers))

    def is_current(self) -> bool:
        for binding in self._bindings:
            binding.refresh()
        pairs = zip(self._optimizers, self._fingerprints, strict=True)
        return all(_fingerprint(optimizer)[1] == fingerprint[1] for optimizer, fingerprint in pairs)

    def replay(self, args: tuple[Any, ...]) -> Any:
        for static, arg in zip(self._inputs, args, strict=True):
            if _is_input(arg):
                static.detach().copy_(arg.detach())
        self._recording.upload()
        self._graph.replay()
        for optimizer in self._optimizers:
            note_step(optimizer)
        for binding in self._bindings:
            binding.ledger.poll()
            binding.skip_run.check(binding.ledger, binding.roster)
        return map_tensors(self._outputs, Tensor.clone)


def _is_input(arg: Any) -> bool:
    return isinstance(arg, Tensor)


def _signature(arg: Any) -> Hashable:
    if _is_input(arg) and arg.is_cuda:
        return arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad
    if arg is None or isinstance(arg, bool | int | float | str):
        return arg
    got = f"a tensor on {arg.device}" if _is_input(arg) else f"a {type(arg).__name__}"
    raise OptionError(
        f"A captured step takes CUDA tensors and constants, but got {got}. Pass each tensor as an argument of its own, "
        "already on the GPU, or use amp.capture(step, enabled=False)."
    )


class CapturedStep:
    """Each call is one step: eager at first, then replayed. See `shim.capture`."""

    def __init__(self, function: Callable[..., Any], warmup: int) -> None:
        self._function, self._warmup = function, warmup
        self._stream = torch.cuda.Stream()
        self._eager_calls: dict[Hashable, int] = {}
        self._graphs: dict[Hashable, _Graph] = {}

    def __call__(self, *args: Any) -> Any:
        key = tuple(map(_signature, args))
        if key in self._graphs and not self._graphs[key].is_current():
            self._graphs.clear()
            self._eager_calls.clear()
        if key not in self._graphs:
            if self._eager_calls.get(key, 0) < self._warmup:
                self._eager_calls[key] = self._eager_calls.get(key, 0) + 1
                return self._run_eagerly(args)
            self._graphs[key] = _Graph(self._function, args, self._stream)
        return self._graphs[key].replay(args)

    def _run_eagerly(self, args: tuple[Any, ...]) -> Any:
        """On the stream that will be captured, so that libraries set up their workspaces there."""
        caller = torch.cuda.current_stream()
        self._stream.wait_stream(caller)
        try:
            with torch.cuda.stream(self._stream):
                return map_tensors(self._function(*args), Tensor.detach)
        finally:
            caller.wait_stream(self._stream)
