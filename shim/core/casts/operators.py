"""Dispatcher rules for the operations in which Apex's lists and autocast's differ.

A rule is Python, and costs some microseconds a call. Most are added only where autocast has none for the device type:
on CUDA that leaves out convolutions, matrix products, norms and activations.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shim.core import patching
from shim.core.casts.wrappers import CASTABLE, widest
from shim.torch_private import autocast as private
from shim.torch_private import versions

HALF = (
    *("linear", "matmul", "mm", "mv", "bmm", "addmm", "addmv", "addr", "addbmm", "baddbmm"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
)
FLOAT = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "reciprocal", "rsqrt", "sinh", "tan"),
    *("pow", "dist", "renorm", "std", "var", "softplus", "layer_norm", "group_norm", "cosine_similarity"),
    *("cross_entropy_loss", "ctc_loss"),
)
#: Float32 as well, since they lack a half kernel on some device. Patterns, so that new operators are covered.
NO_HALF_KERNEL = (
    "linalg_(?!(cross|diagonal|matmul|multi_dot|vecdot|norm|vector_norm)\\b)\\w+",
    "svd|qr|geqrf|or[gm]qr|inverse|cholesky(_solve|_inverse)?|(triangular|lu)_solve|_lu_with_info|(s?log)?det",
    "pinverse|matrix_power|_sparse_(mm|addmm)|sparse_sampled_addmm",
    "fft_i?[rh]?fft[2n]?|i?stft|polar",
    "special_(\\w*(bessel|polynomial)\\w*|airy_ai|erfcx|log_ndtr|ndtri|zeta)",
    "angle|igammac?|special_gammaincc?|(nan)?quantile|histc|histogram(dd)?|pdist|rrelu|fake_quantize_per_tensor_affine",
)
#: Float32 too, unless the caller names a `dtype`.
REDUCTIONS = ("sum", "prod", "cumsum", "cumprod", "norm", "linalg_vector_norm", "softmax", "log_softmax")
#: These refuse mixed dtypes; or autocast refuses the other half dtype in them; or it lowers them, and Apex did not.
PROMOTE = (
    *("addcmul", "addcdiv", "atan2", "lerp"),
    *("cov", "corrcoef", "inner", "chain_matmul", "linalg_matmul", "linalg_multi_dot", "linalg_vecdot"),
    *("dot", "vdot", "cross", "bilinear", "tensordot", "affine_grid_generator"),
    *("scatter", "scatter_add", "masked_scatter", "index_put", "index_add", "index_copy"),
)
#: These promote by themselves, but autocast's rule for them refuses the other half dtype: bfloat16 at O1.
UNRULED = ("cat", "stack")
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
    operands = args[0] if isinstance(args[0], list) else args
    return _cast(device, args, widest(operand for operand in operands if isinstance(operand, Tensor)))


def _to_first(device: str, args: Sequence[Any]) -> Sequence[Any]:
    return _cast(device, args, args[0].dtype) if args[0].dtype in CASTABLE else args


def _attention(device: str, args: Sequence[Any]) -> Sequence[Any]:
    """Query, key and value of one dtype keep it, as under Apex. The mask follows them."""
    mixed = len({tensor.dtype for tensor in args[:3]}) > 1
    return _to_half(device, args) if mixed else _to_first(device, args)


def _einsum(device: str, args: Sequence[Any]) -> Sequence[Any]:
    """Only a matrix product of mixed operands, which Apex refused, goes to half."""
    inputs, _, output = args[0].partition("->")
    mixed = len({tensor.dtype for tensor in args[1]}) > 1
    sums = mixed and any(letter.isalpha() and inputs.count(letter) > 1 and letter not in output for letter in inputs)
    return _to_half(device, args) if sums else args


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
    if args[0].dtype is torch.get_autocast_dtype(device):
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


def _table(device: str, half: torch.dtype, allow_banned: bool) -> dict[Any, Rule]:
    # cuDNN's own rule is faster than ours, but gives float16 whatever autocast's dtype is.
    recurrent = () if (device, half) == ("cuda", torch.float16) else RECURRENT
    added: list[tuple[Iterable[str], Rule]] = [
        (HALF, _to_half),
        ((*FLOAT, *REDUCTIONS, *private.operator_names("|".join(NO_HALF_KERNEL))), _to_float),
        (IN_PLACE, _to_first),
        (recurrent, _recurrent),
        (("complex", "view_as_complex") if half is torch.bfloat16 else (), _to_float),  # it has no complex form
    ]
    replaced: list[tuple[Iterable[str], Rule]] = [
        (PROMOTE, _to_widest),
        (["einsum"], _einsum),
        (["scaled_dot_product_attention"], _attention),
        (["prelu"], _to_first),
        (["grid_sampler", "linalg_matrix_norm"], _to_float),
        (["binary_cross_entropy"], _to_float if allow_banned else _refuse_half),
    ]

    def by_operator(rows: list[tuple[Iterable[str], Rule]]) -> dict[Any, Rule]:
        return {op: rule for names, rule in rows for name in names for op in private.operators(name)}

    missing = {op: rule for op, rule in by_operator(added).items() if not private.has_rule(op, device)}
    return missing | by_operator(replaced)


@patching.row(
    "the dispatcher's autocast rules",
    when="O1, O4",
    why="Rules are added or replaced wherever Apex chose another dtype than autocast does.",
)
def rules(undo: ExitStack, halves: dict[str, torch.dtype], allow_banned: bool) -> None:
    for device, half in halves.items():
        table = _table(device, half, allow_banned)
        kernels: dict[Any, Any] = {
            op: partial(_kernel, device, versions.runnable(op, device, half), rule) for op, rule in table.items()
        }
        kernels |= {op: torch.library.fallthrough_kernel for name in UNRULED for op in private.operators(name)}
        undo.callback(private.register(device, kernels))
