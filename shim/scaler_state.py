"""Saving and loading the loss scalers, in Apex's format and in that of `torch.amp.GradScaler`."""

from __future__ import annotations

import re
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from shim import arguments
from shim.core import session
from shim.core.policy import OptionError, positive_scale
from shim.core.scaling.scaler import WINDOW, LossScaler

#: shim's schedule, under the keys of GradScaler's state.
_SCHEDULE = {"growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": WINDOW}


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """`{"loss_scaler0": {"loss_scale": float, "unskipped": int}, ...}`. Empty with `enabled=False`.

    Args:
        destination: a dict to add the entries to, in place of a new one.
    """
    arguments.require_initialized("state_dict")
    destination = OrderedDict() if destination is None else destination
    destination.update(save(session.current.scalers))
    return destination


def save(scalers: list[LossScaler]) -> dict[str, Any]:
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
    """Restore the loss scalers. Call it after `initialize`.

    Args:
        state_dict: what `amp.state_dict()` or a `torch.amp.GradScaler`'s `state_dict()` returned. A GradScaler's
            scale goes to every dynamic scaler, and leaves static ones alone.
    """
    arguments.require_initialized("load_state_dict")
    restore(session.current.scalers, state_dict)


def to_grad_scaler_state(state_dict: Mapping[str, Any], loss_id: int = 0) -> dict[str, Any]:
    """Turn a saved scaler state into one that `torch.amp.GradScaler.load_state_dict` takes.

    Args:
        state_dict: what `amp.state_dict()` returned, in shim or in Apex. `initialize` need not have been called.
        loss_id: whose scale to take, since a GradScaler has one for all losses.
    """
    entries = _entries(state_dict)
    if loss_id not in entries:
        raise OptionError(f"loss_id={loss_id!r} is not in the scaler state, whose ids are {sorted(entries)}.")
    scale, clean_passes = entries[loss_id]
    # GradScaler grows only when its count equals the interval, and a static scaler counts past that.
    return {"scale": scale, **_SCHEDULE, "_growth_tracker": min(clean_passes, WINDOW - 1)}


def _entries(state_dict: Mapping[str, Any]) -> dict[int, tuple[float, int]]:
    """The scale and the count of clean passes, by loss id."""
    if not isinstance(state_dict, Mapping):
        raise OptionError(f"The scaler state is {state_dict!r}. Pass the dict that amp.state_dict() returned.")
    if foreign := [key for key in state_dict if not (isinstance(key, str) and re.fullmatch(r"loss_scaler\d+", key))]:
        raise OptionError(
            f"Unexpected key(s) in the scaler state: {', '.join(map(repr, foreign[:8]))}. The keys are 'loss_scaler0', "
            "'loss_scaler1' and so on: pass what amp.state_dict() returned."
        )
    return {int(key.removeprefix("loss_scaler")): _read(key, entry) for key, entry in state_dict.items()}


def _restore_from_grad_scaler(scalers: list[LossScaler], state_dict: Mapping[str, Any]) -> None:
    scale = positive_scale("GradScaler's scale", state_dict["scale"])
    clean_passes = arguments.integer("GradScaler's _growth_tracker", state_dict["_growth_tracker"], 0)
    dynamic = [scaler for scaler in scalers if scaler.dynamic]
    others = {key: state_dict[key] for key, ours in _SCHEDULE.items() if state_dict.get(key, ours) != ours}
    if dynamic and others:
        warnings.warn(f"This GradScaler had {others}. Its scale is restored, and moves by {_SCHEDULE}.", stacklevel=4)
    for scaler in dynamic:
        scaler.value, scaler.clean_passes = scale, clean_passes


def restore(scalers: list[LossScaler], state_dict: Mapping[str, Any]) -> None:
    """There are no `scalers` with `enabled=False`."""
    restore_scales(scalers, state_dict)
    for record in session.current.records:
        if record.scalers is scalers:
            record.skips.forget_overflow()


def restore_scales(scalers: list[LossScaler], state_dict: Mapping[str, Any]) -> None:
    """Leaves alone the skips that are due, which other optimizers may have loaded just before."""
    from_torch = isinstance(state_dict, Mapping) and {"scale", "_growth_tracker"} <= state_dict.keys()
    (_restore_from_grad_scaler if from_torch else _restore_entries)(scalers, state_dict)


def _restore_entries(scalers: list[LossScaler], state_dict: Mapping[str, Any]) -> None:
    entries = _entries(state_dict)
    if scalers and set(entries) != set(range(len(scalers))):
        warnings.warn(
            f"The state has {len(entries)} loss scaler(s) ({', '.join(state_dict)}), but amp.initialize had "
            f"num_losses={len(scalers)}. Only those in both are restored.",
            stacklevel=4,
        )
    for loss_id, scaler in enumerate(scalers):
        if loss_id in entries:
            scaler.value, scaler.clean_passes = entries[loss_id]
