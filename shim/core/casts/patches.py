"""The Python attributes of torch that change while the casts are on: what no dispatcher rule can do."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from shim.core.casts import state
from shim.core.casts.wrappers import Kind, casting
from shim.core.policy import HALVES
from shim.core.replacing import patch
from shim.torch_private import autocast as private

Function = Callable[..., Any]

#: Written in Python from several operations, some of which would overflow or round in half.
COMPOSITES = ("interpolate", "local_response_norm", "multilabel_soft_margin_loss")
#: Apex never cast these, but autocast would make the products inside them half. A dispatcher rule can't prevent that
#: under `torch.func`, which takes them apart first. Sparse products and inverses have no half kernels.
UNCAST: tuple[tuple[Any, Kind, tuple[str, ...]], ...] = (
    (torch, "promote", ("cov", "corrcoef", "tensordot")),
    (Tensor, "promote", ("cov", "corrcoef")),
    (torch.linalg, "promote", ("multi_dot", "vecdot")),
    (torch, "float", ("pinverse", "matrix_power", "spmm", "dsmm")),
    (Tensor, "float", ("pinverse", "matrix_power")),
    (torch.linalg, "float", ("pinv", "matrix_power")),
    (torch.sparse, "float", ("mm", "addmm")),
)
#: Float32 operations with an in-place form. Refused here, since torch's own kernels use those forms on half.
NOT_IN_PLACE = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "reciprocal", "rsqrt", "sinh", "tan"),
    *("pow", "cumprod", "cumsum", "renorm"),
)


def _wrapping(around: Function) -> Callable[[Function], Function]:
    """Turn `around(original, *args, **kwargs)` into a decorator."""

    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        return wrapper

    return wrap


@_wrapping
def _without_casts(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with state.suspended():
        return original(*args, **kwargs)


def _note_setting(original: Function) -> Function:
    @private.uncompiled
    def init(node: Any) -> None:
        node._shim_casts = state.current()

    return init


@_wrapping
def _as_in_forward(original: Function, node: Any, *grads: Any) -> Any:
    with state.Scope(getattr(node, "_shim_casts", None)):
        return original(node, *grads)


@_wrapping
def _into_threads(original: Function, modules: Any, *args: Any, **kwargs: Any) -> Any:
    """DataParallel hands its threads autocast's switch, but not its dtype."""
    setting = state.current()

    def run(module: Function, /, *inputs: Any, **options: Any) -> Any:
        with state.Scope(setting, cache=True):
            return module(*inputs, **options)

    carriers = [functools.partial(run, module) for module in modules]
    return original(carriers, *args, **kwargs)


def _casts_half(tensor: Tensor) -> bool:
    return tensor.dtype in HALVES and state.applies_to(tensor)


@_wrapping
def _float_on_host(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    moved = original(tensor, *args, **kwargs)
    return moved.float() if not tensor.is_cpu and _casts_half(tensor) else moved


def _refusing_half(name: str) -> Callable[[Function], Function]:
    def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if args else kwargs.get("input")
        if isinstance(tensor, Tensor) and _casts_half(tensor):
            raise NotImplementedError(
                f"{name}_ cannot run in place on a {tensor.dtype} tensor, because {name} runs in float32 while the "
                f"casts are on. Use {name} without the underscore, or call it inside amp.disable_casts()."
            )
        return original(*args, **kwargs)

    return _wrapping(around)


def _widening(always: bool) -> Callable[[Function], Function]:
    """`half += single` binds the name to a float32 result. Other views of `half` get it rounded."""

    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        def wrapper(tensor: Tensor, other: Any) -> Any:
            mixed = always or (isinstance(other, Tensor) and other.dtype is torch.float32 and other.dim() > 0)
            if not mixed or not _casts_half(tensor) or isinstance(tensor, torch.nn.Parameter):
                return original(tensor, other)
            result = original(tensor.float(), other)
            if result is not NotImplemented:
                tensor.copy_(result)
            return result

        return wrapper

    return wrap


def install(undo: ExitStack, allow_banned: bool) -> None:
    # The engine copies its caller's autocast state, which would re-cast torch's own formulas. Only a custom
    # function's backward gets the casts back, and as its forward had them, since it may run that forward again.
    for owner, name in private.ENGINE_ENTRIES:
        patch(undo, owner, name, _without_casts)
    patch(undo, private.FUNCTION_NODE, "__init__", _note_setting)
    for name in private.NODE_ENTRIES:
        patch(undo, private.FUNCTION_NODE, name, _as_in_forward)
    patch(undo, *private.THREAD_ENTRY, _into_threads)

    patch(undo, Tensor, "cpu", _float_on_host)
    patch(undo, torch.nn.Module, "cpu", _without_casts)  # moving a half model keeps it half
    for name in COMPOSITES:
        patch(undo, F, name, functools.partial(casting, kind="float"))
    for home, kind, names in UNCAST:
        for name in names:
            patch(undo, home, name, functools.partial(casting, kind=kind, final=True))
    for name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"):
        patch(undo, Tensor, name, _widening(always=name == "__ipow__"))
    for name in () if allow_banned else NOT_IN_PLACE:
        for home in (Tensor, torch):
            if hasattr(home, f"{name}_"):
                patch(undo, home, f"{name}_", _refusing_half(name))
