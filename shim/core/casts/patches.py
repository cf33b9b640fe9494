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
from shim.core.casts.wrappers import Function, Kind, around, casting
from shim.core.patching import replace, row
from shim.core.policy import HALVES
from shim.torch_private import autocast as private

#: Written in Python from several operations, some of which would overflow or round in half.
COMPOSITES = ("interpolate", "local_response_norm", "multilabel_soft_margin_loss")
#: Apex never cast these, and they share their dispatcher operator with functions that it did cast.
ALIASES: dict[str, Kind] = {"convolution": "promote", "spmm": "float", "dsmm": "float"}
#: These have dispatcher rules, but `torch.func` takes them apart and turns autocast on again for the products inside.
TAKEN_APART = (
    (torch, ("einsum", "inner", "tensordot", "chain_matmul", "cov", "corrcoef", "pinverse", "matrix_power")),
    (Tensor, ("inner", "cov", "corrcoef", "pinverse", "matrix_power")),
    (torch.linalg, ("matmul", "multi_dot", "vecdot", "pinv", "matrix_power")),
    (F, ("scaled_dot_product_attention",)),
)
#: Float32 operations with an in-place form. Refused here, since torch's own kernels use those forms on half.
NOT_IN_PLACE = (
    *("acos", "asin", "cosh", "erfinv", "exp", "expm1", "log", "log10", "log2", "reciprocal", "rsqrt", "sinh", "tan"),
    *("pow", "cumprod", "cumsum", "renorm"),
)


@around
def _without_casts(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    with state.suspended():
        return original(*args, **kwargs)


def _note_setting(original: Function) -> Function:
    @private.uncompiled
    def init(node: Any) -> None:
        node._shim_casts = state.current()

    return init


@around
def _as_in_forward(original: Function, node: Any, *grads: Any) -> Any:
    with state.Scope(getattr(node, "_shim_casts", None)):
        return original(node, *grads)


@around
def _into_threads(original: Function, modules: Any, *args: Any, **kwargs: Any) -> Any:
    """DataParallel hands its threads autocast's switch, but not its dtype."""
    setting = state.current()

    def run(module: Function, /, *inputs: Any, **options: Any) -> Any:
        with state.Scope(setting, cache=True):
            return module(*inputs, **options)

    carriers = [functools.partial(run, module) for module in modules]
    return original(carriers, *args, **kwargs)


def _whole_under_transforms(original: Function) -> Function:
    whole = casting(original, "promote", final=True)
    return lambda *args, **kwargs: (whole if private.inside_transform() else original)(*args, **kwargs)


def _casts_half(tensor: Tensor) -> bool:
    """Whether this is a tensor of the casts' own low precision. One of the other half dtype is other code's."""
    if tensor.dtype not in HALVES:
        return False
    return state.applies_to(tensor) and tensor.dtype is torch.get_autocast_dtype(tensor.device.type)


@around
def _float_on_host(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    moved = original(tensor, *args, **kwargs)
    return moved.float() if not tensor.is_cpu and _casts_half(tensor) else moved


@around
def _float_for_numpy(original: Function, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """NumPy has no bfloat16, and `.cpu()` does not widen what was computed on the CPU."""
    needs_float = tensor.dtype is torch.bfloat16 and _casts_half(tensor)
    return original(tensor.float() if needs_float else tensor, *args, **kwargs)


def _refusing_half(name: str) -> Callable[[Function], Function]:
    @around
    def refusing(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        tensor = args[0] if args else kwargs.get("input")
        if isinstance(tensor, Tensor) and _casts_half(tensor):
            raise NotImplementedError(
                f"{name}_ cannot run in place on a {tensor.dtype} tensor, because {name} runs in float32 while the "
                f"casts are on. Use {name} without the underscore, or call it inside amp.disable_casts()."
            )
        return original(*args, **kwargs)

    return refusing


def _widening(always: bool) -> Callable[[Function], Function]:
    """`half += single` binds the name to a float32 result. Other views of `half` get it rounded."""

    def wrap(original: Function) -> Function:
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


@row(
    "the autograd engine's entry, and `autograd.Function`'s nodes",
    when="O1, O4",
    why="Torch's backward formulas are never cast. A custom `backward` is, as its `forward` was.",
)
def backward(undo: ExitStack) -> None:
    # The engine copies its caller's autocast state.
    for owner, name in private.ENGINE_ENTRIES:
        replace(undo, owner, name, _without_casts)
    replace(undo, private.FUNCTION_NODE, "__init__", _note_setting)
    for name in private.NODE_ENTRIES:
        replace(undo, private.FUNCTION_NODE, name, _as_in_forward)


@row("DataParallel's `parallel_apply`", when="O1, O4", why="Its threads cast as their caller does.")
def threads(undo: ExitStack) -> None:
    replace(undo, *private.THREAD_ENTRY, _into_threads)


@row("the DataLoader's worker loop", when="O1, O4", why="Forked workers would inherit the casts. They load uncast.")
def workers(undo: ExitStack) -> None:
    replace(undo, *private.WORKER_ENTRY, _without_casts)


@row(
    "`Tensor.cpu`, `Tensor.numpy` and `Module.cpu`",
    when="O1, O4",
    why="A half GPU tensor arrives in float32, as under Apex. NumPy gets bfloat16 as float32.",
)
def host(undo: ExitStack) -> None:
    replace(undo, Tensor, "cpu", _float_on_host)
    replace(undo, Tensor, "numpy", _float_for_numpy)
    replace(undo, torch.nn.Module, "cpu", _without_casts)  # moving a half model keeps it half


@row(
    "`interpolate`, `local_response_norm`, `multilabel_soft_margin_loss`, `einsum` and some linear algebra",
    when="O1, O4",
    why="They are made of several operations, none of which may run in half.",
)
def composites(undo: ExitStack) -> None:
    for name in COMPOSITES:
        replace(undo, F, name, functools.partial(casting, kind="float"))
    for name, kind in ALIASES.items():
        replace(undo, torch, name, functools.partial(casting, kind=kind, final=True))
    for home, names in TAKEN_APART:
        for name in names:
            replace(undo, home, name, _whole_under_transforms)


@row(
    "`+=`, `-=`, `*=`, `/=` and `**=` of tensors", when="O1, O4", why="Half with float32 gives float32, as under Apex."
)
def assignments(undo: ExitStack) -> None:
    for name in ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"):
        replace(undo, Tensor, name, _widening(always=name == "__ipow__"))


@row(
    "`exp_` and the other in-place forms of float32 operations",
    when="O1, O4",
    why="They refuse half tensors, as under Apex, unless `allow_banned` is set.",
)
def refusals(undo: ExitStack) -> None:
    for name in NOT_IN_PLACE:
        for home in (Tensor, torch):
            if hasattr(home, f"{name}_"):
                replace(undo, home, f"{name}_", _refusing_half(name))


ROWS = (backward, threads, workers, host, composites, assignments, refusals)
