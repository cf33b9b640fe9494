"""Apex's editable lists of functions. Only a departure from their first contents changes a cast."""

from __future__ import annotations

import torch.nn.functional as F

from shim.core import casts
from shim.lists import functional_overrides

__all__ = ["apply_edits", "functional_overrides"]


def _listed() -> dict[str, casts.Kind]:
    kinds: dict[str, casts.Kind] = dict.fromkeys(functional_overrides.FP32_FUNCS, "float")
    kinds.update(dict.fromkeys(functional_overrides.FP16_FUNCS, "half"))  # in both lists: half, as in Apex
    return kinds


_BUILT_IN = _listed()


def apply_edits() -> None:
    """Hand the edits to the casts. As in Apex, a name that this torch lacks is passed over."""
    listed = _listed()
    edited = [name for name in _BUILT_IN | listed if listed.get(name) != _BUILT_IN.get(name)]
    casts.set_functional_rules({name: listed.get(name, "keep") for name in edited if callable(getattr(F, name, None))})
