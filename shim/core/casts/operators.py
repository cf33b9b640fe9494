"""Dispatcher rules for the operations in which Apex's lists and autocast's differ.

A rule is Python, and costs some microseconds a call. Nearly all are added only where autocast has none for the device
type: on CUDA that leaves out every operation that a common network runs once a layer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shim.core.casts.wrappers import CASTABLE, widest
from shim.core.policy import HALVES
from shim.torch_private import autocast as private

HALF = (
    *("linear", "matmul", "mm", "mv", "bmm", "addmm", "addmv", "addr", "addbmm", "baddbmm", "einsum", "prelu"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
)
FLOAT = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "reciprocal", "rsqrt", "sinh", "tan"),
    *("pow", "dist", "renorm", "std", "var", "softplus", "layer_norm", "group_norm", "cosine_similarity"),
    *("cross_entropy_loss", "ctc_loss", "grid_sampler", "linalg_pinv"),
)
#: Float32 too, unless the caller names a `dtype`.
REDUCTIONS = ("sum", "prod", "cumsum", "cumprod", "norm", "linalg_vector_norm", "softmax", "log_softmax")
#: These refuse mixed dtypes. The element-wise operations, `cat` and `stack` promote by themselves.
PROMOTE = (
    *("dot", "vdot", "cross", "bilinear", "tensordot", "affine_grid_generator"),
    *("scatter", "scatter_add", "masked_scatter", "index_put", "index_add", "index_copy"),
)
IN_PLACE = (
    *("addmm_", "addmv_", "addr_", "addbmm_", "baddbmm_", "lerp_"),
    *("scatter_", "scatter_add_", "masked_scatter_", "index_put_", "index_add_", "index_copy_"),
)
RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")

Rule = Callable[[str, Sequence[Any]], Sequence[Any]]


def _cast(device: str, values: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    def one(value: Any) -> Any:
        if isinstance(value, Tensor):
            fits = value.dtype is dtype or value.dtype not in CASTABLE or value.device.type != device
            return value if fits else value.to(dtype)
        return _cast(device, value, dtype) if isinstance(value, list) else value

    return [one(value) for value in values]


def _to_half(device: str, args: Sequence[Any]) -> Sequence[Any]:
    return _cast(device, args, torch.get_autocast_dtype(device))


def _to_float(device: str, args: Sequence[Any]) -> Sequence[Any]:
    return _cast(device, args, torch.float32)


def _to_widest(device: str, args: Sequence[Any]) -> Sequence[Any]:
    return _cast(device, args, widest(arg for arg in args if isinstance(arg, Tensor)))


def _to_first(device: str, args: Sequence[Any]) -> Sequence[Any]:
    return _cast(device, args, args[0].dtype) if args[0].dtype in CASTABLE else args


def _recurrent(device: str, args: Sequence[Any]) -> Sequence[Any]:
    half = torch.get_autocast_dtype(device)
    place = 2 if isinstance(args[3], bool) else 3  # of the weights; the packed overload has batch sizes before them
    return _cast(device, [*args[:place], _cast_flat(args[place], half), *args[place + 1 :]], half)


def _cast_flat(weights: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Weights that share one buffer, cast into a buffer of the same layout: cuDNN warns and copies otherwise."""
    storage = None if torch.compiler.is_compiling() or torch.jit.is_tracing() else private.shared_storage(weights)
    if storage is None or any(w.dtype != torch.float32 or not w.is_contiguous() for w in weights):
        return weights
    flat = weights[0].new_zeros(storage.nbytes() // 4, dtype=dtype)
    spans = [slice(w.storage_offset(), w.storage_offset() + w.numel()) for w in weights]
    for span, weight in zip(spans, weights, strict=True):
        flat[span] = weight.flatten()
    return [flat[span].view_as(weight) for span, weight in zip(spans, weights, strict=True)]


def _refuse_half(device: str, args: Sequence[Any]) -> Sequence[Any]:
    if args[0].dtype in HALVES:
        raise NotImplementedError(
            f"binary_cross_entropy (BCELoss) got {args[0].dtype} probabilities, whose gradient does not fit that "
            "dtype. Remove the sigmoid before it and use binary_cross_entropy_with_logits (BCEWithLogitsLoss), or "
            "give the sigmoid x.float(). amp.register_float_function(torch, 'sigmoid') does that for torch.sigmoid and "
            "nn.Sigmoid. To run it as it is, call amp.init(allow_banned=True)."
        )
    return _to_float(device, args)


@private.uncompiled
def _kernel(device: str, op: Any, rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
    chosen = kwargs.get("dtype") is not None or isinstance(args[-1], torch.dtype)
    return private.call_plainly(device, op, args if chosen else rule(device, args), kwargs)


def install(device: str, half: torch.dtype, allow_banned: bool) -> Callable[[], None]:
    """Add the rules for one device type. Returns the call that takes them out again."""
    # cuDNN's own rule is faster than ours, but gives float16 whatever autocast's dtype is.
    recurrent = () if (device, half) == ("cuda", torch.float16) else RECURRENT
    table: list[tuple[Sequence[str], Rule]] = [
        (HALF, _to_half),
        (FLOAT + REDUCTIONS, _to_float),
        (PROMOTE, _to_widest),
        (IN_PLACE, _to_first),
        (recurrent, _recurrent),
    ]
    rules = {
        op: rule
        for names, rule in table
        for name in names
        for op in private.operators(name)
        if not private.has_rule(op, device)
    }
    # Two rules replace autocast's, which on CUDA only promotes the first and refuses the second in every dtype.
    rules[torch.ops.aten.grid_sampler.default] = _to_float
    rules[torch.ops.aten.binary_cross_entropy.default] = _to_float if allow_banned else _refuse_half
    return private.register(device, {op: partial(_kernel, device, op, rule) for op, rule in rules.items()})
