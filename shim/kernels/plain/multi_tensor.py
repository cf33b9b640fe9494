"""The rules of nearly every step, by torch's foreach and fused operations, which need no copies into stacks.

The host's time is what counts here: an operation costs it about as much as ten visits to a tensor.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shim.kernels.lists import count_none, gather, same
from shim.kernels.plain.call import Call
from shim.kernels.plain.rules import RULES
from shim.kernels.settings import AdamSettings, SgdSettings
from shim.torch_private import foreach

Tensors = Sequence[Tensor]
DEVICE_TYPES = ("cpu", "cuda", "xpu")  #: those with float64, and with fused optimizers
DTYPES = {torch.float32, torch.float16, torch.bfloat16}
FLOAT32 = {torch.float32}


def _distinct(tensors: Tensors, attribute: str) -> set[Any]:
    return set(gather(tensors, attribute))


def _strides(tensors: Tensors) -> list[Any]:
    return list(map(Tensor.stride, tensors))


def _unversioned(tensors: Tensors) -> list[Tensor]:
    """The same memory, which can be written without raising the tensors' version counters."""
    return gather(tensors, "data")


def _copy_all(sources: Tensors, targets: Tensors) -> None:
    """A list that mixes dtypes would be copied one by one, or by some versions wrongly."""
    kinds = list(zip(gather(sources, "dtype"), gather(targets, "dtype"), strict=True))
    if len(set(kinds)) == 1:
        foreach.copy_(targets, sources)
        return
    by_kind = defaultdict(list)
    for kind, source, target in zip(kinds, sources, targets, strict=True):
        by_kind[kind].append((target, source))
    for pairs in by_kind.values():
        foreach.copy_(*zip(*pairs, strict=True))


def _times(tensors: Tensors, factor: Any) -> Tensors:
    """New float32 tensors."""
    if _distinct(tensors, "dtype") == FLOAT32:
        return foreach.mul(tensors, factor)
    _copy_all(tensors, products := [torch.empty_like(tensor, dtype=torch.float32) for tensor in tensors])
    foreach.mul_(products, factor)
    return products


def _norms(tensors: Tensors, flag: Tensor | None) -> Tensor:
    """In float64 a norm can't overflow, so it also tells whether all elements are finite."""
    norms = torch.stack(foreach.norm(tensors, 2, dtype=torch.float64))
    if flag is not None:
        flag.logical_or_(norms.sum() * 0)
    return norms


def _flag_non_finite(tensors: Tensors, flag: Tensor) -> None:
    """Quicker than `_norms`, which makes a tensor for each one. These must be float32, and ours to write to."""
    found = flag.new_zeros((), dtype=torch.float32)
    foreach.check_and_multiply_(tensors, found, torch.ones_like(found))
    flag.logical_or_(found)


def _unscale(call: Call) -> Tensor | None:
    grads, earlier, outs = call.columns
    assert call.factor is not None and call.flag is not None
    inverse = call.factor.reciprocal().reshape(())
    in_place = earlier is None and _distinct(outs, "dtype") == FLOAT32
    if in_place:
        fresh: Tensors = _unversioned(outs)
        if not same(grads, outs):
            _copy_all(grads, fresh)
        foreach.mul_(fresh, inverse)
    else:
        fresh = _times(grads, inverse)
    checked_by_norms = call.sums and earlier is None
    if not checked_by_norms:
        _flag_non_finite(fresh, call.flag)
    if pairs := [pair for pair in zip(fresh, earlier or (), strict=False) if pair[1] is not None]:
        foreach.add_(*zip(*pairs, strict=True))
    if not in_place:
        _copy_all(fresh, _unversioned(outs))
    return _norms(fresh, call.flag if checked_by_norms else None).square().float() if call.sums else None


def _squared_norms(call: Call) -> Tensor:
    norms = _norms(call.columns[0], call.flag)
    return (norms if call.factor is None else norms * call.factor.reshape(())).square().float()


def _multiply(call: Call) -> None:
    (tensors,), factor = call.columns, call.factor.reshape(())  # type: ignore[union-attr]
    if _distinct(tensors, "dtype") == FLOAT32:
        foreach.mul_(tensors, factor)
    else:  # torch would round the factor to the tensors' dtype
        _copy_all(_times(tensors, factor), tensors)


def _copy(call: Call) -> None:
    _copy_all(call.columns[0], _unversioned(call.columns[1]))


def _count(call: Call) -> None:
    foreach.add_(_unversioned(call.columns[0]), 1)


def _fused_update(call: Call, update: Callable[..., None], copies: Tensors | None, *state: Any, **options: Any) -> None:
    grads, weights = call.columns[:2]
    if call.factor is not None or _distinct(grads, "dtype") != FLOAT32:
        grads = _times(grads, 1.0 if call.factor is None else call.factor.reshape(()))
    if not all(map(Tensor.is_contiguous, (*grads, *weights))):
        pairs = zip(grads, weights, strict=True)
        grads = [g if g.stride() == w.stride() else torch.empty_like(w).copy_(g) for g, w in pairs]
    update(_unversioned(weights), grads, *state, maximize=False, **options)
    if copies is not None:
        _copy_all(weights, _unversioned(copies))


def _adam(call: Call) -> None:
    _, weights, means, variances, copies, steps = call.columns
    s = AdamSettings(*map(float, call.settings))  # type: ignore[arg-type]
    if steps is None:
        steps = [weights[0].new_full((), s.step)] * len(weights)
    elif s.step:
        steps = foreach.add(steps, s.step)
    update = foreach.fused_adamw_ if s.decoupled else foreach.fused_adam_
    options = dict(lr=s.lr, beta1=1 - s.fade1, beta2=1 - s.fade2, weight_decay=s.decay, eps=s.eps, amsgrad=False)
    _fused_update(call, update, copies, means, variances, [], steps, **options)


def _sgd(call: Call) -> None:
    _, _, momenta, copies, _ = call.columns
    s = SgdSettings(*map(float, call.settings))  # type: ignore[arg-type]
    options = dict(lr=s.lr, momentum=s.momentum, dampening=s.dampening, weight_decay=s.decay, nesterov=bool(s.nesterov))
    _fused_update(call, foreach.fused_sgd_, copies, momenta or [], is_first_step=False, **options)


def _is_ordinary(call: Call) -> bool:
    """Whether all tensors are strided floats of at most 32 bits, on one device, and shaped as their rows' first."""
    leads, *others = call.columns
    device = leads[0].device
    if device.type not in DEVICE_TYPES or not _is_strided_float(leads):
        return False
    shapes = None
    for number, column in enumerate(others, 1):
        if column is None or same(column, leads):
            continue
        shapes = shapes or gather(leads, "shape")
        wanted = [()] * len(leads) if number == RULES[call.name].counter else shapes
        if count_none(column):
            if (call.name, number) != ("unscale", 1):
                return False
            wanted = [shape for shape, tensor in zip(shapes, column, strict=True) if tensor is not None]
            column = [tensor for tensor in column if tensor is not None]
        if not (_is_strided_float(column) and _distinct(column, "device") <= {device}):
            return False
        if gather(column, "shape") != wanted:
            return False
    return True


def _is_strided_float(tensors: Tensors) -> bool:
    """And not lazily negated, as the gradient of a conjugate's imaginary part is: these operations refuse that."""
    is_strided = _distinct(tensors, "layout") <= {torch.strided}
    return is_strided and _distinct(tensors, "dtype") <= DTYPES and not any(map(Tensor.is_neg, tensors))


def _can_fuse(weights: Tensors, *state: Tensors | None) -> bool:
    """The fused operations take every tensor for a flat array of float32."""
    columns = [weights, *filter(None, state)]
    if any(_distinct(column, "dtype") != FLOAT32 for column in columns):
        return False
    if all(all(map(Tensor.is_contiguous, column)) for column in columns):
        return True
    strides = _strides(weights)
    dense = all(w.is_contiguous() or w.is_contiguous(memory_format=torch.channels_last) for w in weights)
    return dense and all(_strides(column) == strides for column in columns[1:])


_CHORES = {"unscale": _unscale, "squared_norms": _squared_norms, "multiply": _multiply, "copy": _copy, "count": _count}


def choose(call: Call) -> Callable[[Call], Tensor | None] | None:
    """The function here that computes what the call's rule does, if there is one."""
    decided_on_device = call.skip is not None or isinstance(call.settings, Tensor)
    if call.name not in (*_CHORES, "adam", "sgd") or decided_on_device or not _is_ordinary(call):
        return None
    if call.name == "adam":
        adam, steps = AdamSettings(*call.settings), call.columns[5]  # type: ignore[arg-type]
        usual = adam.bias_correction and adam.grad_averaging and (steps is None or _distinct(steps, "dtype") == FLOAT32)
        return _adam if usual and _can_fuse(*call.columns[1:4]) else None
    if call.name == "sgd":
        sgd, (_, weights, momenta, _, steps) = SgdSettings(*call.settings), call.columns  # type: ignore[arg-type]
        usual = steps is None and not sgd.decay_after_momentum and bool(sgd.momentum) == (momenta is not None)
        return _sgd if usual and _can_fuse(weights, momenta) else None
    return _CHORES[call.name]
