"""Pickles of release 0.1.0 name these here. This file stays for ever."""

from shim.core.model.state_dict import load
from shim.core.model.state_dict import save_as_float32 as widen

__all__ = ["load", "widen"]
