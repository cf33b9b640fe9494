"""Mixed precision with the API of NVIDIA Apex: ``import shim as amp``."""

from __future__ import annotations

import importlib
from typing import Any

from shim import _initialize, lists
from shim._amp_state import _amp_state
from shim.casting import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from shim.frontend import fuse_stock_optimizers, init, initialize
from shim.scaler_state import load_state_dict, state_dict
from shim.training import (
    Status,
    capture,
    clip_grad_norm_,
    grad,
    master_params,
    masters_to_weights,
    scale_loss,
    status,
    weights_to_masters,
)

__version__ = "0.1.0"
__all__ = [
    "Status",
    "_amp_state",
    "_initialize",
    "capture",
    "clip_grad_norm_",
    "diagnose",
    "disable_casts",
    "float_function",
    "fuse_stock_optimizers",
    "grad",
    "half_function",
    "init",
    "initialize",
    "install",
    "lists",
    "load_state_dict",
    "master_params",
    "masters_to_weights",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
    "status",
    "weights_to_masters",
]

_LAZY_MODULES = ("catalyst", "fp16_utils", "multi_tensor_apply", "normalization", "optimizers", "parallel")
_LAZY_FUNCTIONS = {"install": "shim.alias", "diagnose": "shim.diagnosis"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return importlib.import_module(f"shim.{name}")
    if name in ("amp", "handle"):  # files of apex.amp, whose names are all here
        return importlib.import_module(__name__)
    if name in _LAZY_FUNCTIONS:
        return getattr(importlib.import_module(_LAZY_FUNCTIONS[name]), name)
    raise AttributeError(f"module 'shim' has no attribute {name!r}")
