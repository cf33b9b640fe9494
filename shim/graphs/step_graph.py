"""A whole training step as a CUDA graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from shim.advice import long_skips
from shim.core import events, tensor_lists
from shim.core.loop import takeover, upkeep
from shim.core.nested.walk import map_tensors
from shim.core.update import live_settings as recording
from shim.core.update import torch_optim
from shim.core.update.step_count import DeviceStepCount
from shim.graphs.gpu import Gpu
from shim.graphs.module_state import ModuleState
from shim.torch_private.optim import note_step

Arguments = dict[int | str, Any]  #: by position or keyword

# Options that decide which kernels run, so that a graph holds only while they stay on or off.
_STRUCTURAL = ("momentum", "dampening", "weight_decay", *torch_optim.UNCOVERED)


def _memory(optimizer: Any) -> list[Tensor]:
    """The tensors of an optimizer that a graph reads and writes."""
    values = [value for group in optimizer.param_groups for value in (*group["params"], *group.values())]
    values += [value for state in optimizer.state.values() if isinstance(state, dict) for value in state.values()]
    if record := takeover.find_or_adopt(optimizer):
        values += upkeep.follow_edits(record).weights
        values += [tensor for scaler in record.scalers for tensor in (scaler.scale, scaler.overflow)]
    counts = [
        count.tensor for group in optimizer.param_groups if isinstance(count := group.get("step"), DeviceStepCount)
    ]
    return [value for value in values if isinstance(value, Tensor)] + counts


def _fingerprint(optimizer: Any) -> list[Any]:
    """What any graph has baked in: addresses, and the choices that were made."""
    memory = _memory(optimizer)
    marks: list[Any] = [list(map(Tensor.data_ptr, memory)), tensor_lists.requiring_grad(memory)]
    for group in optimizer.param_groups:
        marks.append(
            [id(group), *(isinstance(value := group.get(name), Tensor) or bool(value) for name in _STRUCTURAL)]
        )
    if record := takeover.find_or_adopt(optimizer):
        marks.append([(scaler.settings, scaler.static_value == 1) for scaler in record.scalers])
    return marks


def _constants(optimizer: Any) -> list[Any]:
    """The settings, which an optimizer's own step bakes in as well."""
    options = (item for group in optimizer.param_groups for item in group.items())
    return [item for item in options if isinstance(item[1], int | float | tuple)]


class _Notes(events.Listener):
    """Tells the recording which optimizers the step uses."""

    def pass_began(self, backward: events.BackwardPass) -> None:
        for record in backward.records:
            recording.note(record.optimizer)

    def after_step(self, record: Any) -> None:
        recording.note(record.optimizer, stepped=True)


def call_with(function: Callable[..., Any], arguments: Arguments) -> Any:
    args = [value for place, value in arguments.items() if isinstance(place, int)]
    return function(*args, **{place: value for place, value in arguments.items() if isinstance(place, str)})


class StepGraph:
    """The step for one set of input shapes."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments, gpu: Gpu) -> None:
        tensors = {place: arg for place, arg in arguments.items() if isinstance(arg, Tensor)}
        self._inputs = {place: arg.detach().clone().requires_grad_(arg.requires_grad) for place, arg in tensors.items()}
        self._recording, self._modules = recording.Recording(gpu.device), ModuleState()
        self.replays = 0

        def step() -> Any:
            with recording.into(self._recording), events.listening(_Notes()), self._modules.watching():
                return map_tensors(call_with(function, {**arguments, **self._inputs}), Tensor.detach)

        gpu.release_unused_memory()
        self._replay, self._outputs = gpu.capture(step, gpu.new_pool())
        self._optimizers = list(self._recording.optimizers.values())
        self._records = [record for record in map(takeover.find_or_adopt, self._optimizers) if record]
        for record in self._records:
            if id(record.optimizer) not in self._recording.stepped:
                upkeep.zero_grad(record, set_to_none=True, plain_too=True)  # the captured pass has not run
                raise RuntimeError(
                    "A captured step must include the step() of each optimizer that it gives gradients, but this "
                    f"{type(record.optimizer).__name__}'s is missing. Move it and all its passes in."
                )
        self._fingerprints = list(map(_fingerprint, self._optimizers))
        self._kept = [(_memory(o), list(o.param_groups)) for o in self._optimizers]  # so no address is used again
        self._rigid = [optimizer for optimizer in self._optimizers if id(optimizer) not in self._recording.live]
        self._constants = list(map(_constants, self._rigid))

    def change(self) -> str:
        """What has been replaced since the capture, or "" if the graph still holds."""
        if list(map(_constants, self._rigid)) != self._constants:
            events.warn_at_caller(
                "The settings of an optimizer that takes its own step have changed, so amp.capture starts over. To "
                "change them at every step, use an optimizer that runs on shim's kernels, at a level other than O0."
            )
            return "an optimizer's setting"
        is_current = list(map(_fingerprint, self._optimizers)) == self._fingerprints
        return self._modules.change() if is_current else "an optimizer's weight or state"

    def replay(self, arguments: Arguments) -> Any:
        self.replays += 1
        for place, static in self._inputs.items():
            static.detach().copy_(arguments[place].detach())
        self._recording.upload()
        self._replay()
        for optimizer in self._optimizers:
            note_step(optimizer)
        for record in self._records:
            record.skips.poll()
            long_skips.explain(record)
        return map_tensors(self._outputs, Tensor.clone)
