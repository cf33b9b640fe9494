"""An optimizer's state as lists for the kernels, in their dtype and layout."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from shim.core import tensor_lists
from shim.core.replicas import shards
from shim.core.update.step_count import DeviceStepCount

_INDEX = "_shim_state_index"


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
    local_columns: list[list[Tensor]]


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
        if not tensor_lists.same_objects(entries, self.entries):
            self.entries, self.batches = entries, {}


def state_columns(
    optimizer: Optimizer,
    params: list[Tensor],
    names: Sequence[str],
    scalars: dict[str, float] | None = None,
    counts: Sequence[str] = (),
) -> list[list[Any]]:
    """The parameters' state tensors by name, then their `scalars`, then their `counts` as DeviceStepCounts.

    Missing ones start at 0, or at the scalar's given value. Of a DTensor it gives this rank's part.
    For use inside `UpdatePlan.each`.
    """
    scalars = scalars or {}
    keys, index = (*names, *scalars, *counts), _StateIndex.of(optimizer)
    known = index.batches.get(id(params[0]))
    if known is not None and tensor_lists.same_objects(known.params, params):
        columns = (list(map(dict.get, known.states, repeat(key))) for key in keys)
        if all(map(tensor_lists.same_objects, columns, known.columns)):
            return known.local_columns
    states = [optimizer.state[param] for param in params]
    for param, state in zip(params, states, strict=True):
        for name, start in scalars.items():
            state[name] = as_scalar(state.get(name, start), param.device)
        for name in counts:
            state[name] = DeviceStepCount.on(param.device, state.get(name, 0))
        for name in names:
            _conform(state, name, param)
    found = [[state[key] for state in states] for key in keys]
    checked = _Checked(params, states, found, list(map(shards.local, found)))
    index.entries, index.batches[id(params[0])] = list(optimizer.state.values()), checked
    return checked.local_columns


def forget_state(optimizer: Optimizer) -> None:
    """Have the state checked again, and let go of its old tensors."""
    vars(optimizer).pop(_INDEX, None)


def verify_state(optimizer: Optimizer) -> None:
    """Ahead of a step: notice whether the script has changed the state's entries."""
    _StateIndex.of(optimizer).verify(optimizer.state)
