"""Saving and loading the loss scalers, in Apex's format."""

from __future__ import annotations

import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from shim import arguments
from shim.core import session
from shim.core.policy import OptionError, positive_scale
from shim.core.scaler import Scaler


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """`{"loss_scaler0": {"loss_scale": float, "unskipped": int}, ...}`. Empty with `enabled=False`."""
    arguments.require_initialized("state_dict")
    destination = OrderedDict() if destination is None else destination
    destination.update(save(session.current.scalers))
    return destination


def save(scalers: list[Scaler]) -> dict[str, Any]:
    return {f"loss_scaler{i}": {"loss_scale": s.value, "unskipped": s.clean_passes} for i, s in enumerate(scalers)}


def _read(key: str, entry: Any) -> tuple[float, int]:
    if not isinstance(entry, Mapping) or not {"loss_scale", "unskipped"} <= entry.keys():
        raise OptionError(
            f"The scaler state's {key!r} is {entry!r}, but needs 'loss_scale' and 'unskipped'. "
            "Pass all of what amp.state_dict() returned."
        )
    unskipped = arguments.integer(f"{key}'s unskipped", entry["unskipped"], 0)
    return positive_scale(f"{key}'s loss_scale", entry["loss_scale"]), min(unskipped, 2**31 - 1)


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the scalers from `state_dict()`. Call it after `initialize`."""
    arguments.require_initialized("load_state_dict")
    restore(session.current.scalers, state_dict)


def restore(scalers: list[Scaler], state_dict: Mapping[str, Any]) -> None:
    """There are no `scalers` with `enabled=False`."""
    if not isinstance(state_dict, Mapping):
        raise OptionError(f"The scaler state is {state_dict!r}. Pass the dict that amp.state_dict() returned.")
    if foreign := [key for key in state_dict if not (isinstance(key, str) and re.fullmatch(r"loss_scaler\d+", key))]:
        raise OptionError(
            f"Unexpected key(s) in the scaler state: {', '.join(map(repr, foreign[:8]))}. The keys are 'loss_scaler0', "
            "'loss_scaler1' and so on: pass what amp.state_dict() returned."
        )
    entries = {int(key.removeprefix("loss_scaler")): _read(key, entry) for key, entry in state_dict.items()}
    if scalers and set(entries) != set(range(len(scalers))):
        warnings.warn(
            f"The state has {len(entries)} loss scaler(s) ({', '.join(state_dict)}), but amp.initialize had "
            f"num_losses={len(scalers)}. Only those in both are restored.",
            stacklevel=3,
        )
    for loss_id, scaler in enumerate(scalers):
        if loss_id in entries:
            scaler.value, scaler.clean_passes = entries[loss_id]
