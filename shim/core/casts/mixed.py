"""Where the parts that `keep_float32` named meet half ones.

A float32 value stays float32 until a half layer takes it, since it may not fit into half before a norm has shrunk it.
Most operations promote mixed operands by themselves. Those listed here would raise, so they get a rule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shim.core.casts import state
from shim.core.casts.wrappers import CASTABLE, Function, widest
from shim.core.nested.walk import map_sequences
from shim.core.patching import replace, row
from shim.torch_private.tensors import viewed

_KEPT = "_shim_kept"

#: From a call's floating tensors, in order, to the dtype that it runs in.
Rule = Callable[[list[Tensor]], torch.dtype]


def mark(tensor: Tensor) -> None:
    """Have the listed operations run in float32 if they take this tensor or a view of it, also at O1."""
    vars(tensor)[_KEPT] = True


def unmark(tensor: Tensor) -> None:
    vars(tensor).pop(_KEPT, None)


def _as_the_layer(tensors: list[Tensor]) -> torch.dtype:
    return widest(tensors[1:])


def _as_any_weights(tensors: list[Tensor]) -> torch.dtype:
    return widest([tensor for tensor in tensors if isinstance(viewed(tensor), nn.Parameter)] or tensors)


def _as_the_narrowest_input(tensors: list[Tensor]) -> torch.dtype:
    """Attention's fast kernels need half, and sum in float32. The mask comes fourth, and has no say."""
    return min((tensor.dtype for tensor in tensors[:3]), key=lambda dtype: dtype.itemsize)


def _as_the_first(tensors: list[Tensor]) -> torch.dtype:
    return tensors[0].dtype


_CONVOLUTIONS = [f"conv{kind}{dimensions}d" for kind in ("", "_transpose") for dimensions in "123"]
_PRODUCTS = ("matmul", "mm", "mv", "bmm", "addmm", "addmv", "addbmm", "baddbmm", "dot", "inner")
_INDEXED = ("scatter", "scatter_add", "scatter_reduce", "masked_scatter", "index_put", "index_add", "index_copy")
_RULES: list[tuple[Rule, tuple[Any, ...], Iterable[str]]] = [
    (_as_the_layer, (F, torch), (*_CONVOLUTIONS, "conv_tbc", "prelu")),
    (_as_the_layer, (F,), ("linear",)),
    (_as_any_weights, (torch, Tensor), _PRODUCTS),
    (_as_any_weights, (torch,), ("einsum", "tensordot", "bilinear")),
    (_as_any_weights, (F,), ("bilinear",)),
    (_as_any_weights, (Tensor,), ("__matmul__",)),
    (_as_the_narrowest_input, (F,), ("scaled_dot_product_attention",)),
    (widest, (torch,), ("layer_norm", "group_norm", "rms_norm", "grid_sampler", "cdist", "complex", "polar")),
    (widest, (F,), ("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "embedding_bag")),
    (widest, (F,), [f"{name}_loss" for name in ("nll", "mse", "smooth_l1", "huber", "soft_margin", "multi_margin")]),
    (widest, (torch, Tensor), (*_INDEXED, "lerp", "cross")),
    (_as_the_first, (Tensor,), [f"{name}_" for name in (*_INDEXED, "lerp", "addmm", "addmv", "addbmm", "baddbmm")]),
    (_as_the_first, (Tensor,), ("__setitem__",)),
]


def _floats(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            if value.dtype in CASTABLE:
                found.append(value)
        elif type(value) in (list, tuple):
            found += _floats(value)
    return found


def _choose(rule: Rule, tensors: list[Tensor]) -> torch.dtype | None:
    """The dtype for a call, or None to leave it to torch."""
    singles = [tensor for tensor in tensors if tensor.dtype is torch.float32]
    if not singles:
        return None
    first = singles[0]
    device = "cuda" if first.is_cuda else "cpu" if first.is_cpu else first.device.type  # `device` is slow to build
    is_cast, is_mixed = device != "meta" and torch.is_autocast_enabled(device), len(singles) < len(tensors)
    for tensor in singles if (is_mixed or is_cast) and rule is not _as_the_first else ():
        if getattr(viewed(tensor), _KEPT, False):
            return torch.float32
    return rule(tensors) if is_mixed and not is_cast else None


def _following(rule: Rule) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            dtype = _choose(rule, _floats((*args, *kwargs.values())))
            if dtype is None or kwargs.get("out") is not None:
                return original(*args, **kwargs)
            args, values = map_sequences(
                (args, [*kwargs.values()]), lambda t: t.to(dtype) if t.dtype in CASTABLE else t
            )
            with state.suspended():
                return original(*args, **dict(zip(kwargs, values, strict=True)))

        return wrapper

    return wrap


@row(
    "`linear`, convolutions, matrix products, norms and other functions that refuse mixed dtypes",
    when="`keep_float32`",
    why="They take float32 and half together. The fused path of transformer layers, which would not, is off.",
)
def operands(undo: ExitStack) -> None:
    for rule, owners, names in _RULES:
        for owner in owners:
            for name in names:
                replace(undo, owner, name, _following(rule))
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    torch.backends.mha.set_fastpath_enabled(False)
