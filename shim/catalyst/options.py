"""`initialize` for callers that keep its options in one dict with others, as Catalyst does."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import shim

_OPTIONS = frozenset(inspect.signature(shim.initialize).parameters) - {"models", "optimizers"}


def split(params: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The options of `initialize`, and the others."""
    ours = {name: value for name, value in params.items() if name in _OPTIONS}
    return ours, {name: value for name, value in params.items() if name not in _OPTIONS}


def _ordered(value: Any) -> Any:
    return OrderedDict(value) if isinstance(value, dict) else value


def initialize_apex(model: Any, optimizer: Any = None, **params: Any) -> tuple[Any, Any]:
    """`initialize` as Catalyst's helper of this name called it.

    The default level is O0, keys that `initialize` doesn't take are ignored, dicts come back as OrderedDicts,
    and the result is always the pair (model, optimizer).
    """
    options = {"opt_level": "O0", **split(params)[0]}
    shim.initialize(model, optimizer, **options)  # in place
    return _ordered(model), _ordered(optimizer)
