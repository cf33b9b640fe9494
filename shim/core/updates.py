"""An optimizer's parameter groups and state, turned into kernel calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from shim import kernels
from shim.core import bulk, recording
from shim.core.roster import Part

_INDEX = "_shim_state_index"

# Momentum buffer -> steps taken on it. With dampening the first step is special, and only the device knows which
# that is: the host also makes buffers for steps that turn out to be skipped.
_momentum_steps = WeakIdKeyDictionary()


class Batch(NamedTuple):
    """The rows of one kernel call."""

    params: list[Tensor]
    grads: list[Tensor]
    copies: list[Tensor] | None  #: half weights, which get the rounded result
    factor: Tensor | None  #: what the gradients have yet to be multiplied by

    def squared_norms(self) -> Tensor:
        squares = kernels.squared_norms(self.grads)
        return squares if self.factor is None else squares * self.factor.to(squares.device).square()


@dataclass(frozen=True)
class Step:
    """One call of `optimizer.step`."""

    batches: list[list[Batch]]  #: by parameter group
    skip: Tensor | None = None

    @classmethod
    def over(
        cls,
        parts: list[list[Part]],
        skip: Tensor | None = None,
        factor: Tensor | None = None,
        master_grads: Sequence[Tensor | None] = (),
        master_factor: Tensor | None = None,
    ) -> Step:
        """Those parameters that have a gradient."""
        of_masters = iter(master_grads)

        def batches(group: list[Part]) -> Iterator[Batch]:
            for params, weights in group:
                if weights is None:
                    grads, params = bulk.where_present(bulk.grads(params), params)
                else:
                    grads, params, weights = bulk.where_present(list(islice(of_masters, len(params))), params, weights)
                if params:
                    yield Batch(params, grads, weights, factor if weights is None else master_factor)

        return cls([list(batches(group)) for group in parts], skip)

    def each(
        self, optimizer: Optimizer, read: Callable[[dict[str, Any]], Any]
    ) -> Iterator[tuple[dict[str, Any], Batch, Any]]:
        """Every batch, with its group and with the kernel settings that `read` makes of the group."""
        recording.note(optimizer, stepped=True, live=True)
        _StateIndex.of(optimizer).verify(optimizer.state)
        for group, batches in zip(optimizer.param_groups, self.batches, strict=True):
            if batches:
                settings = recording.settings(lambda group=group: read(group), batches[0].params[0].device)  # type: ignore[misc]
                for batch in batches:
                    yield group, batch, settings


def _conform(state: dict[str, Any], name: str, param: Tensor) -> None:
    """Give a state tensor its parameter's device and layout, and at least float32."""
    value, dtype = state.get(name), torch.promote_types(param.dtype, torch.float32)
    if value is None:
        state[name] = torch.zeros_like(param, dtype=dtype)
    elif value.shape != param.shape:
        raise ValueError(
            f"The optimizer's {name!r} has shape {tuple(value.shape)}, but its parameter has {tuple(param.shape)}. "
            "Load the state that was saved with this model, with the parameters in the same order."
        )
    elif value.is_sparse or (value.device, value.dtype, value.stride()) != (param.device, dtype, param.stride()):
        state[name] = torch.empty_like(param, dtype=dtype).copy_(value.to_dense())


def as_scalar(value: Any, device: torch.device) -> Tensor:
    """A number as a float32 scalar on `device`. One that is such a scalar already is returned as it is."""
    if not isinstance(value, Tensor) or value.device != device:
        return torch.full((), float(value), dtype=torch.float32, device=device)
    return value if value.dtype == torch.float32 and value.dim() == 0 else value.float().reshape(())


class _Checked(NamedTuple):
    params: list[Tensor]
    states: list[dict[str, Any]]
    columns: list[list[Tensor]]


class _StateIndex:
    """Where each batch's state was at the last step. Looking a tensor up in a dict would run Python for each."""

    def __init__(self) -> None:
        self.entries: list[Any] = []
        self.batches: dict[int, _Checked] = {}

    @classmethod
    def of(cls, optimizer: Optimizer) -> _StateIndex:
        return vars(optimizer).get(_INDEX) or vars(optimizer).setdefault(_INDEX, cls())

    def verify(self, state: dict[Any, Any]) -> None:
        """Start afresh if an entry of the state has come, gone or been replaced."""
        entries = list(state.values())
        if not bulk.same(entries, self.entries):
            self.entries, self.batches = entries, {}


def state_columns(
    optimizer: Optimizer, params: list[Tensor], names: Sequence[str], scalars: dict[str, float] | None = None
) -> list[list[Tensor]]:
    """The parameters' state tensors by name, then their `scalars`. Missing ones start at 0, or at the given value.

    For use inside `Step.each`.
    """
    scalars = scalars or {}
    keys, index = (*names, *scalars), _StateIndex.of(optimizer)
    known = index.batches.get(id(params[0]))
    if known is not None and bulk.same(known.params, params):
        columns = (list(map(dict.get, known.states, repeat(key))) for key in keys)
        if all(map(bulk.same, columns, known.columns)):
            return known.columns
    states = [optimizer.state[param] for param in params]
    for param, state in zip(params, states, strict=True):
        for name, start in scalars.items():
            state[name] = as_scalar(state.get(name, start), param.device)
        for name in names:
            _conform(state, name, param)
    checked = _Checked(params, states, [[state[key] for state in states] for key in keys])
    index.entries, index.batches[id(params[0])] = list(optimizer.state.values()), checked
    return checked.columns


def forget_state(optimizer: Optimizer) -> None:
    """Have the state checked again, and let go of its old tensors."""
    vars(optimizer).pop(_INDEX, None)


def sgd(optimizer: Optimizer, step: Step, decay_after_momentum: bool = False) -> None:
    """torch.optim.SGD's step, on its state."""

    def read(group: dict[str, Any]) -> kernels.SgdSettings:
        options = (group[name] for name in ("lr", "momentum", "dampening", "weight_decay", "nesterov"))
        return kernels.SgdSettings(*options, decay_after_momentum)  # type: ignore[call-arg]

    for group, batch, settings in step.each(optimizer, read):
        buffers = counters = None
        if group["momentum"]:
            state = optimizer.state
            new = [p for p in batch.params if state[p].get("momentum_buffer") is None] if group["dampening"] else []
            (buffers,) = state_columns(optimizer, batch.params, ["momentum_buffer"])
            for param in new:
                _momentum_steps[state[param]["momentum_buffer"]] = as_scalar(0, param.device)
            if group["dampening"]:
                counters = list(map(_momentum_steps.get, buffers))
                kernels.count(bulk.where_present(counters)[0], step.skip)
        kernels.sgd(batch.grads, batch.params, buffers, batch.copies, counters, settings, step.skip, batch.factor)


def drop_unused_momentum(saved: dict[str, Any]) -> None:
    """Take out of a state dict the buffers on which every step so far was skipped."""
    for key, state in list(saved["state"].items()):
        buffer = state.get("momentum_buffer") if isinstance(state, dict) else None
        if buffer is not None and (steps := _momentum_steps.get(buffer)) is not None and not steps:
            del saved["state"][key]


def adam_settings(group: dict[str, Any], decoupled: int) -> kernels.AdamSettings:
    beta1, beta2 = group["betas"]
    switches = bool(decoupled), bool(group.get("bias_correction", True)), bool(group.get("grad_averaging", True))
    return kernels.AdamSettings(group["lr"], 1 - beta1, 1 - beta2, group["eps"], group["weight_decay"], *switches)
