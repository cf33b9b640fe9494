"""Wrappers that cast a Python function's arguments while the casts are on."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor

from shim.core.casts import state
from shim.core.nested.walk import map_sequences
from shim.core.policy import HALVES
from shim.torch_private import versions

#: What a function's floating arguments become. "keep" leaves them as they are.
Kind = Literal["half", "float", "promote", "keep"]

Function = Callable[..., Any]

CASTABLE = (*HALVES, torch.float32)


def around(advice: Function) -> Callable[[Function], Function]:
    """Turn `advice(original, *args, **kwargs)` into what `patching.replace` takes."""
    return lambda original: functools.partial(advice, original)


def widest(tensors: Iterable[Tensor]) -> torch.dtype:
    """The dtype that all the castable ones among `tensors` have, else float32."""
    dtypes = [tensor.dtype for tensor in tensors if tensor.dtype in CASTABLE]
    return dtypes[0] if dtypes and all(dtype == dtypes[0] for dtype in dtypes) else torch.float32


def _cast(arguments: Any, kind: Kind) -> Any:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    if kind == "promote":
        map_sequences(arguments, note)
    wide = widest(found)

    def cast(tensor: Tensor) -> Tensor:
        if tensor.dtype not in CASTABLE or not state.applies_to(tensor):
            return tensor
        return tensor.to(torch.get_autocast_dtype(tensor.device.type) if kind == "half" else wide)

    return arguments if kind == "keep" else map_sequences(arguments, cast)


def casting(fn: Function, kind: Kind, *, final: bool = False) -> Function:
    """`fn` with its arguments cast. With `final` the operations inside it do not cast them again."""

    @versions.keep_when_compiled
    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not state.active():
            return fn(*args, **kwargs)
        names = [name for name in kwargs if name != "out"]
        args, values = _cast((args, [kwargs[name] for name in names]), kind)
        kwargs = {**kwargs, **dict(zip(names, values, strict=True))}
        if not final:
            return fn(*args, **kwargs)
        with state.suspended():
            return fn(*args, **kwargs)

    return wrapper
