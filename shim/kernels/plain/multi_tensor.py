"""The rules of nearly every step, by torch's foreach and fused operations, which need no copies into stacks.

The host's time is what counts here: an operation costs it about as much as ten visits to a tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shim.kernels.lists import count_none, gather, same
from shim.kernels.plain import traits
from shim.kernels.plain.call import Call
from shim.kernels.plain.rules import RULES
from shim.kernels.settings import AdamSettings, SgdSettings
from shim.torch_private import foreach

Tensors = Sequence[Tensor]
DEVICE_TYPES = ("cpu", "cuda", "xpu")  #: those with float64, and with fused optimizers


class Column(NamedTuple):
    tensors: Tensors
    traits: traits.Traits


def _unversioned(column: Column) -> Column:
    """The same memory, which can be written without raising the tensors' version counters.

    To put the counters back afterwards would be quicker, but a backward in another thread could see them raised.
    """
    return Column(gather(column.tensors, "data"), column.traits)


#: Operations that have been seen to leave version counters alone on a type of device.
_need_no_views: set[tuple[foreach.Operation, str]] = set()


def _write(operation: foreach.Operation, column: Column, *args: Any, **kwargs: Any) -> None:
    """Run a fused operation in place. Today's raise no counter, but torch does not promise that, so the first tells."""
    key = operation, column.traits.device.type
    if key in _need_no_views:
        operation(column.tensors, *args, **kwargs)
        return
    views = _unversioned(column).tensors
    operation(views, *args, **kwargs)
    if foreach.is_unwritten(views[0]):
        _need_no_views.add(key)


def _scalar(tensor: Any) -> Tensor:
    return tensor.reshape(()) if tensor.dim() else tensor


def _copy_all(sources: Column, targets: Column) -> None:
    """A list that mixes dtypes would be copied one by one, or by some versions wrongly."""
    if len(sources.traits.dtypes) == len(targets.traits.dtypes) == 1:
        foreach.copy_(targets.tensors, sources.tensors)
        return
    by_kind = defaultdict(list)
    for source, target in zip(sources.tensors, targets.tensors, strict=True):
        by_kind[source.dtype, target.dtype].append((target, source))
    for pairs in by_kind.values():
        foreach.copy_(*zip(*pairs, strict=True))


def _times(column: Column, factor: Any) -> Column:
    """New float32 tensors."""
    if column.traits.is_float32:
        return Column(foreach.mul(column.tensors, factor), column.traits)
    tensors = [torch.empty_like(tensor, dtype=torch.float32) for tensor in column.tensors]
    products = Column(tensors, column.traits._replace(dtypes={torch.float32}))
    _copy_all(column, products)
    foreach.mul_(tensors, factor)
    return products


def _norms(tensors: Tensors, flag: Tensor | None) -> Tensor:
    """In float64 a norm can't overflow, so it also tells whether all elements are finite."""
    norms = torch.stack(foreach.norm(tensors, 2, dtype=torch.float64))
    if flag is not None:
        flag.logical_or_(norms.sum() * 0)
    return norms


def _flag_non_finite(column: Column, flag: Tensor, factor: Tensor | None = None) -> None:
    """After multiplying by any `factor`. Quicker than `_norms`. The tensors must be float32, and ours to write to."""
    found = flag.new_zeros((), dtype=torch.float32)
    if factor is not None:  # this checks only what it reads, and the product may overflow
        _write(foreach.check_and_multiply_, column, found, factor)
    _write(foreach.check_and_multiply_, column, found, torch.ones_like(found))
    flag.logical_or_(found)


def _unscale(call: Call, grads: Column, _: Column | None, outs: Column) -> Tensor | None:
    assert call.flag is not None
    earlier, inverse = call.columns[1], _scalar(call.factor).reciprocal()
    if grads is outs and earlier is None and outs.traits.is_float32:
        _flag_non_finite(outs, call.flag, inverse)
        return _norms(outs.tensors, None).square().float() if call.sums else None
    outs = _unversioned(outs)
    if earlier is None and outs.traits.is_float32:
        fresh = outs
        _copy_all(grads, outs)
        foreach.mul_(outs.tensors, inverse)
    else:
        fresh = _times(grads, inverse)
    checked_by_norms = call.sums and earlier is None
    if not checked_by_norms:
        _flag_non_finite(fresh, call.flag)
    if pairs := [pair for pair in zip(fresh.tensors, earlier or (), strict=False) if pair[1] is not None]:
        foreach.add_(*zip(*pairs, strict=True))
    if fresh is not outs:
        _copy_all(fresh, outs)
    return _norms(fresh.tensors, call.flag if checked_by_norms else None).square().float() if call.sums else None


def _squared_norms(call: Call, column: Column) -> Tensor:
    norms = _norms(column.tensors, call.flag)
    return (norms if call.factor is None else norms * _scalar(call.factor)).square().float()


def _multiply(call: Call, column: Column) -> None:
    if column.traits.is_float32:
        foreach.mul_(column.tensors, _scalar(call.factor))
    else:  # torch would round the factor to the tensors' dtype
        _copy_all(_times(column, _scalar(call.factor)), column)


def _copy(_: Call, sources: Column, targets: Column) -> None:
    _copy_all(sources, _unversioned(targets))


def _count(_: Call, counters: Column) -> None:
    foreach.add_(_unversioned(counters).tensors, 1)


def _fusable_grads(call: Call, grads: Column, weights: Column) -> Tensors:
    """In float32, multiplied by the factor, and laid out as the weights are."""
    is_laid_out = grads.traits.strides == weights.traits.strides
    if call.factor is not None or not grads.traits.is_float32:
        grads = _times(grads, 1.0 if call.factor is None else _scalar(call.factor))
    return grads.tensors if is_laid_out else list(map(_laid_out_like, grads.tensors, weights.tensors))


def _laid_out_like(grad: Tensor, weight: Tensor) -> Tensor:
    if grad.stride() == weight.stride():
        return grad
    if grad.is_contiguous() and weight.is_contiguous():  # on CUDA, torch 2.4 compares even the strides of length 1
        return grad.as_strided(weight.shape, weight.stride())
    return torch.empty_like(weight).copy_(grad)


def _adam(
    call: Call, grads: Column, weights: Column, means: Column, squares: Column, copies: Column | None, steps: Any
) -> None:
    s = AdamSettings(*map(float, call.settings))  # type: ignore[arg-type]
    if steps is None:
        numbers = [weights.tensors[0].new_full((), s.step)] * len(weights.tensors)
    else:
        numbers = foreach.add(steps.tensors, s.step) if s.step else steps.tensors
    update = foreach.fused_adamw_ if s.decoupled else foreach.fused_adam_
    options = dict(lr=s.lr, beta1=1 - s.fade1, beta2=1 - s.fade2, weight_decay=s.decay, eps=s.eps, amsgrad=False)
    lists = _fusable_grads(call, grads, weights), means.tensors, squares.tensors
    _write(update, weights, *lists, [], numbers, maximize=False, **options)
    if copies:
        _copy_all(weights, _unversioned(copies))


def _sgd(call: Call, grads: Column, weights: Column, momenta: Column | None, copies: Column | None, _: None) -> None:
    s = SgdSettings(*map(float, call.settings))  # type: ignore[arg-type]
    options = dict(lr=s.lr, momentum=s.momentum, dampening=s.dampening, weight_decay=s.decay, nesterov=bool(s.nesterov))
    lists = _fusable_grads(call, grads, weights), momenta.tensors if momenta else []
    _write(foreach.fused_sgd_, weights, *lists, is_first_step=False, maximize=False, **options)
    if copies:
        _copy_all(weights, _unversioned(copies))


_FUNCTIONS: dict[str, Callable[..., Tensor | None]] = {
    "unscale": _unscale,
    "squared_norms": _squared_norms,
    "multiply": _multiply,
    "copy": _copy,
    "count": _count,
    "adam": _adam,
    "sgd": _sgd,
}


def _ordinary_columns(call: Call) -> list[Any] | None:
    """None unless all tensors are ordinary, on one device, and shaped as their rows' first."""
    leads, *others = call.columns
    lead = traits.of(leads)
    if lead is None or lead.device.type not in DEVICE_TYPES:
        return None
    columns: list[Column | None] = [Column(leads, lead)]
    for number, tensors in enumerate(others, 1):
        if tensors is None or same(tensors, leads):
            columns.append(None if tensors is None else columns[0])
            continue
        shapes: list[Any] = [()] * len(leads) if number == RULES[call.name].counter else lead.shapes
        if (call.name, number) == ("unscale", 1) and count_none(tensors):  # the one column that may have gaps
            shapes = [shape for shape, tensor in zip(shapes, tensors, strict=True) if tensor is not None]
            if not (tensors := [tensor for tensor in tensors if tensor is not None]):
                columns.append(None)
                continue
        found = traits.of(tensors)
        if found is None or found.device != lead.device or found.shapes != shapes:
            return None
        columns.append(Column(tensors, found))
    return columns


def _can_fuse(weights: Column, *state: Column | None) -> bool:
    """The fused operations take every tensor for a flat array of float32."""
    columns = [weights, *filter(None, state)]
    return weights.traits.dense and all(
        column.traits.is_float32 and column.traits.strides == weights.traits.strides for column in columns
    )


def _is_usual(call: Call, columns: list[Any]) -> bool:
    """Whether an update has none of the options that the fused operations lack."""
    if call.name == "adam":
        adam, steps = AdamSettings(*call.settings), columns[5]  # type: ignore[arg-type]
        usual = adam.bias_correction and adam.grad_averaging and (steps is None or steps.traits.is_float32)
        return usual and _can_fuse(*columns[1:4])
    if call.name == "sgd":
        sgd, (_, weights, momenta, _, steps) = SgdSettings(*call.settings), columns  # type: ignore[arg-type]
        usual = steps is None and not sgd.decay_after_momentum and bool(sgd.momentum) == (momenta is not None)
        return usual and _can_fuse(weights, momenta)
    return True


def choose(call: Call) -> Callable[[], Tensor | None] | None:
    """The function here that computes what the call's rule does, if there is one, with its arguments bound."""
    if call.name not in _FUNCTIONS or call.skip is not None or isinstance(call.settings, Tensor):
        return None
    columns = _ordinary_columns(call)
    return partial(_FUNCTIONS[call.name], call, *columns) if columns and _is_usual(call, columns) else None
