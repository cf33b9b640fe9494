"""TorchScript's table of built-in functions. The rules for old scripts load this file, so it must not import shim."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.jit._builtins


def script_as(wrapper: Any, original: Any) -> Callable[[], object]:
    """Have TorchScript compile calls of `wrapper` as calls of `original`. Returns the call that undoes this."""
    table = torch.jit._builtins._get_builtin_table()
    if id(original) in table:
        table[id(wrapper)] = table[id(original)]
    else:
        wrapper.__prepare_scriptable__ = lambda: original
    return lambda: table.pop(id(wrapper), None)
