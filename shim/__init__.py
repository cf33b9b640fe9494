"""Mixed precision with the API of NVIDIA Apex: ``import shim as amp``."""

from __future__ import annotations

import importlib
import logging
from typing import Any

from shim import _running
from shim.alias import names as _apex_names

#: Why this torch won't do. The import passes, since libraries import Apex in case it is wanted. Any use raises this.
_refusal: Exception | None = None

if not _running.AS_LAUNCHER:
    importlib.import_module("torch")  # first: under `shim run` that starts the legacy rules, which use torch_private
    from shim import torch_private

    try:
        with torch_private.importing("shim"):
            from shim import _initialize, advice, lists  # noqa: F401  (importing advice turns it on)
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
            from shim.frontend import fuse_stock_optimizers, init, initialize, restore
            from shim.keeping import keep_float32
            from shim.scaler_state import load_state_dict, state_dict, to_grad_scaler_state
            from shim.training import (
                Status,
                capture,
                clip_grad_norm_,
                grad,
                master_params,
                masters_to_weights,
                named_master_params,
                scale_loss,
                status,
                weights_to_masters,
            )
    except torch_private.UnsupportedTorch as error:
        _refusal = error
        logging.getLogger("shim").error("%s", error)

__version__ = "0.2.0"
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
    "keep_float32",
    "lists",
    "load_state_dict",
    "master_params",
    "masters_to_weights",
    "named_master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "restore",
    "scale_loss",
    "speed_up",
    "state_dict",
    "status",
    "to_grad_scaler_state",
    "weights_to_masters",
]

_LAZY_MODULES = ("catalyst", *_apex_names.SUBPACKAGES)
_LAZY_FUNCTIONS = {"install": "shim.alias", "diagnose": "shim.diagnosis", "speed_up": "shim.graphs"}


def _import(module: str, name: str) -> Any:
    with importlib.import_module("shim.torch_private").importing(f"shim.{name}"):
        return importlib.import_module(module)


def __getattr__(name: str) -> Any:
    if _refusal and name in (*__all__, *_LAZY_MODULES):
        raise _refusal.with_traceback(None)
    if name in _LAZY_MODULES:
        return _import(f"shim.{name}", name)
    if name in ("amp", "handle"):  # files of apex.amp, whose names are all here
        return importlib.import_module(__name__)
    if name in _LAZY_FUNCTIONS:
        return getattr(_import(_LAZY_FUNCTIONS[name], name), name)
    raise AttributeError(f"module 'shim' has no attribute {name!r}")
