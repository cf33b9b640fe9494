"""`amp.keep_float32`, and the same request from ``shim run --keep-float32``."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import nn

from shim import arguments
from shim.core.model import float32, forward, patterns
from shim.core.model.patterns import Part
from shim.core.policy import OptionError

Models = TypeVar("Models")

_matched: set[str] = set()  # the flag's patterns that an earlier call of `initialize` found


def keep_float32(model: Models, *names: str) -> Models:
    """Have parts of a model store and compute in float32 at every level. Call it before `initialize`.

        amp.keep_float32(model, "head", "blocks.*.norm", "*.inv_freq")

    Args:
        model: A module, or a list, tuple or dict of them.
        *names: Glob patterns for modules, parameters and buffers, named as in `named_modules()` and `state_dict()`.
            `*` stands for any text, dots too. A module is kept with all that is in it.

    Returns:
        `model`.

    Raises:
        RuntimeError: A pattern matches nothing, or its part is initialized already. Nothing has changed then.
    """
    models = arguments.models(model, "model")
    wanted: list[Any] = [each for name in names for each in (name if isinstance(name, list | tuple | set) else [name])]
    if not wanted or not models:
        raise OptionError("amp.keep_float32 needs a model and a name, as in amp.keep_float32(model, 'head').")
    parts = []
    for name in wanted:
        if not isinstance(name, str):
            kind = f"the class {name.__name__}" if isinstance(name, type) else f"a {type(name).__name__}"
            raise TypeError(f"amp.keep_float32 takes names, such as 'head' or '*.norm', and got {kind}.")
        parts += _find(models, name.strip(), "amp.keep_float32")
    float32.request(parts)
    return model


def follow_flag(models: Sequence[nn.Module]) -> None:
    """Keep what SHIM_KEEP_FLOAT32 names. Each pattern must match in one of these models, or in an earlier call's."""
    parts = []
    for pattern in filter(None, map(str.strip, os.environ.get("SHIM_KEEP_FLOAT32", "").split(","))):
        if models and (pattern not in _matched or patterns.matches(models, pattern)):
            parts += _find(models, pattern, "--keep-float32")
            _matched.add(pattern)
    float32.request(parts)
    for model in models if parts else ():
        float32.check(model)


def _find(models: Sequence[nn.Module], pattern: str, source: str) -> list[Part]:
    parts = patterns.matches(models, pattern)
    if not parts:
        raise patterns.no_match(models, pattern, source)
    roots = [module for model in models for module in model.modules() if forward.settings_of(module)]
    initialized = {id(module) for root in roots for module in root.modules()}
    if any(id(part.module) in initialized and not float32.is_requested(part) for part in parts):
        raise OptionError(
            f"{source}: {pattern!r} names a part of a model that is initialized already. Call amp.keep_float32 before "
            "amp.initialize. In mid-run, call amp.restore(model, optimizer) first, and amp.initialize again after it."
        )
    return parts
