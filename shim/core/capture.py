"""A whole training step as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from shim.core import alarms, attach, bulk, recording, stock
from shim.core.containers import map_tensors
from shim.core.device_count import DeviceCount
from shim.core.policy import OptionError
from shim.torch_private.optim import note_step

# Options that decide which kernels run, so that a graph holds only while they stay on or off.
_STRUCTURAL = ("momentum", "dampening", "weight_decay", *stock.UNCOVERED)


def _memory(optimizer: Any) -> list[Tensor]:
    """The tensors of an optimizer that a graph reads and writes."""
    values = [value for group in optimizer.param_groups for value in (*group["params"], *group.values())]
    values += [value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()]
    if binding := attach.find(optimizer):
        values += binding.refresh().weights
        values += [tensor for scaler in binding.scalers for tensor in (scaler.scale, scaler.overflow)]
    counts = [count.tensor for group in optimizer.param_groups if isinstance(count := group.get("step"), DeviceCount)]
    return [value for value in values if isinstance(value, Tensor)] + counts


def _fingerprint(optimizer: Any) -> list[Any]:
    """What any graph has baked in: addresses, and the choices that were made."""
    memory = _memory(optimizer)
    marks: list[Any] = [list(map(Tensor.data_ptr, memory)), bulk.requiring_grad(memory)]
    for group in optimizer.param_groups:
        marks.append(
            [id(group), *(isinstance(value := group.get(name), Tensor) or bool(value) for name in _STRUCTURAL)]
        )
    if binding := attach.find(optimizer):
        marks.append([(scaler.settings, scaler.fixed == 1) for scaler in binding.scalers])
    return marks


def _constants(optimizer: Any) -> list[Any]:
    """The settings, which an optimizer's own step bakes in as well."""
    options = (item for group in optimizer.param_groups for item in group.items())
    return [item for item in options if isinstance(item[1], int | float | tuple)]


class _Graph:
    """The step for one set of input shapes."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], stream: torch.cuda.Stream) -> None:
        self._inputs = [
            arg.detach().clone().requires_grad_(arg.requires_grad) if isinstance(arg, Tensor) else arg for arg in args
        ]
        self._recording = recording.Recording(stream.device)
        self._graph = torch.cuda.CUDAGraph()
        with recording.into(self._recording), torch.cuda.graph(self._graph, stream=stream):
            self._outputs = map_tensors(function(*self._inputs), Tensor.detach)
        self._optimizers = list(self._recording.optimizers.values())
        self._bindings = [binding for binding in map(attach.find, self._optimizers) if binding]
        for binding in self._bindings:
            if id(binding.optimizer) not in self._recording.stepped:
                binding.zero_grad(set_to_none=True, direct_too=True)  # the captured pass has not run
                raise RuntimeError(
                    "A captured step must include the step() of each optimizer that it gives gradients, but this "
                    f"{type(binding.optimizer).__name__}'s is missing. Move it and all its passes in."
                )
        self._fingerprints = list(map(_fingerprint, self._optimizers))
        self._kept = [(_memory(o), list(o.param_groups)) for o in self._optimizers]  # so no address is used again
        self._rigid = [optimizer for optimizer in self._optimizers if id(optimizer) not in self._recording.live]
        self._constants = list(map(_constants, self._rigid))

    def is_current(self) -> bool:
        if list(map(_constants, self._rigid)) != self._constants:
            alarms.warn(
                "The settings of an optimizer that takes its own step have changed, so amp.capture starts over. To "
                "change them at every step, use an optimizer that runs on shim's kernels, at a level other than O0."
            )
            return False
        return list(map(_fingerprint, self._optimizers)) == self._fingerprints

    def replay(self, args: tuple[Any, ...]) -> Any:
        for static, arg in zip(self._inputs, args, strict=True):
            if isinstance(arg, Tensor):
                static.detach().copy_(arg.detach())
        self._recording.upload()
        self._graph.replay()
        for optimizer in self._optimizers:
            note_step(optimizer)
        for binding in self._bindings:
            binding.ledger.poll()
            binding.skip_run.check(binding.ledger, binding.roster)
        return map_tensors(self._outputs, Tensor.clone)


def _signature(arg: Any) -> Hashable:
    if isinstance(arg, Tensor) and arg.is_cuda:
        return arg.shape, arg.stride(), arg.dtype, arg.device, arg.requires_grad
    if arg is None or isinstance(arg, bool | int | float | str):
        return arg
    got = f"a tensor on {arg.device}" if isinstance(arg, Tensor) else f"a {type(arg).__name__}"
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
