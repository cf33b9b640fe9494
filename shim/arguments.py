"""Reading the models and optimizers that scripts pass: one, or a list, tuple or dict of them."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

from torch import nn

from shim.core import session
from shim.core.loop import takeover
from shim.core.loop.record import OptimizerRecord, is_optimizer, wrapper_chain
from shim.core.policy import OptionError
from shim.core.scaling.scaler import LossScaler


def _members(value: Any) -> list[Any]:
    if value is None:
        return []
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
    return list({id(item): item for item in items}.values())


def models(value: Any, name: str = "models") -> list[nn.Module]:
    found = _members(value)
    for item in found:
        if not isinstance(item, nn.Module):
            raise TypeError(
                f"{name} must be an nn.Module, or a list, tuple or dict of them, not {type(item).__name__}."
            )
    return found


def optimizers(value: Any) -> list[Any]:
    found = _members(value)
    for item in found:
        if not is_optimizer(item):
            raise TypeError(
                "optimizers must be an optimizer (anything with param_groups and step), or a list, tuple or dict of "
                f"them, not {type(item).__name__}."
            )
    return found


def integer(name: str, value: Any, lowest: int) -> int:
    try:
        if (number := operator.index(value)) >= lowest:
            return number
    except TypeError:
        pass
    raise OptionError(f"{name}={value!r} is not valid. Pass an integer from {lowest} up.")


def require_initialized(function: str) -> None:
    if session.current.policy is None:
        raise RuntimeError(
            f"amp.{function} was called before amp.initialize. Call amp.initialize(model, optimizer, opt_level=...) "
            "first."
        )


def records(function: str, given: list[Any]) -> list[OptimizerRecord]:
    """The optimizers' records. Those that were initialized with `enabled=False` have none."""
    require_initialized(function)
    state, found = session.current, {}
    for optimizer in given:
        if (record := takeover.find_or_adopt(optimizer)) is not None:
            found[id(record)] = record
        elif state.enabled and not any(
            layer is other for layer in wrapper_chain(optimizer) for other in state.bypassed
        ):
            raise OptionError(
                f"amp.{function} got an instance of {type(optimizer).__name__} that was never initialized. Pass it to "
                "amp.initialize(model, optimizer, ...) first; a copy of an optimizer needs that too."
            )
    return list(found.values())


class LossIdError(OptionError, IndexError):
    """Apex raised IndexError here."""


def scalers_of(found: list[OptimizerRecord]) -> list[LossScaler]:
    """Where optimizers have different settings, a dynamic scale is the one that is safe for all."""
    choices = [record.scalers for record in found] or [session.current.scalers]
    return next((choice for choice in choices if choice[0].dynamic), choices[0])


def scaler(found: list[OptimizerRecord], loss_id: Any) -> LossScaler:
    scalers = scalers_of(found)
    if not hasattr(loss_id, "__index__") or operator.index(loss_id) not in range(len(scalers)):
        raise LossIdError(
            f"loss_id={loss_id!r} is not valid. The choices are {', '.join(map(str, range(len(scalers))))}, since "
            f"amp.initialize had num_losses={len(scalers)}."
        )
    return scalers[loss_id]
