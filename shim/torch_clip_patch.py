"""`torch.nn.utils.clip_grad_norm_`, run by our kernels when it is given just an initialized optimizer's parameters.

Torch's own makes two tensors and several calls for each parameter, and would reveal the masters' gradients.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from types import FunctionType, GeneratorType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from shim import kernels
from shim.core import events, patching, session, tensor_lists
from shim.core.grads.stash import Phase
from shim.core.loop import clip as clipping
from shim.core.loop import step, takeover, upkeep
from shim.core.loop.record import OptimizerRecord
from shim.core.replicas import shards
from shim.torch_private.autocast import uncompiled

#: Each `master_params(optimizer)` that a script holds, and that optimizer.
_listings: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def note_listing(generator: Iterator[Tensor], optimizer: Any) -> None:
    """Lets a clip of this generator skip running it, which would reveal the masters' gradients."""
    _listings[generator] = optimizer


@patching.row(
    "The body of `torch.nn.utils.clip_grad_norm_`",
    when="O1 to O5",
    why="Clips an initialized optimizer's gradients on shim's kernels, and tells a clip from `zero_grad`.",
)
def clip_on_kernels(undo: ExitStack) -> None:
    """The body is replaced, so that names which were imported earlier get it too."""
    function = inspect.unwrap(clip_grad.clip_grad_norm_)  # inside its `no_grad`
    if isinstance(function, FunctionType) and function.__globals__ is vars(clip_grad):  # or it is another library's
        patching.replace_body(undo, function, _in_front_of)


def _in_front_of(own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def clip_grad_norm_(
        parameters: Any, max_norm: Any, norm_type: Any = 2.0, error_if_nonfinite: Any = False, foreach: Any = None
    ) -> Tensor:
        if torch.compiler.is_compiling():
            return own(parameters, max_norm, norm_type, error_if_nonfinite, foreach)
        usual = foreach is None and not error_if_nonfinite and norm_type == 2
        options = max_norm, norm_type, error_if_nonfinite, foreach
        return _clip_any(parameters, float(max_norm) if usual else None, partial(_clip_listed, own, options))

    ours, theirs = (list(inspect.signature(function).parameters) for function in (clip_grad_norm_, own))
    return wraps(own)(clip_grad_norm_) if ours == theirs else own  # a later torch may have further options


def _clip_listed(own: Callable[..., Tensor], options: tuple[Any, ...], params: list[Tensor]) -> Tensor:
    """Torch's norm of DTensors is global, but of FullyShardedDataParallel's parameters it is this rank's alone."""
    if params and (owner := _owner(params)) and owner.sharding and not shards.has_dtensors(params):
        return clipping.clip_sharded(params, *options[:3])
    return own(params, *options)


@uncompiled
def _clip_any(parameters: Any, max_norm: float | None, by_torch: Callable[[list[Tensor]], Tensor]) -> Tensor:
    """Without `max_norm`, the options are some that only torch's code has."""
    record = _about_to_list(parameters)
    if record is not None and (norm := _clip(record, max_norm)) is not None:
        parameters.close()
        return norm
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed and isinstance(parameters, GeneratorType):
        # Torch's warning, which from there would name our line and so show only once for the whole script.
        events.warn_at_caller("`parameters` is an empty generator, no gradient clipping will occur.")
    if listed and record is None and (owner := _owner(listed)) and (norm := _clip(owner, max_norm)) is not None:
        return norm
    events.tell("before_clip", listed)
    clipped = set(tensor_lists.ids(listed))
    owners = [
        each for each in session.current.records_of_thread() if not clipped.isdisjoint(map(id, each.table.weights))
    ]
    with upkeep.writing_half_grads(owners):
        return by_torch(listed)


def _about_to_list(parameters: Any) -> OptimizerRecord | None:
    """The record behind a `master_params(optimizer)` that has not begun."""
    if not isinstance(parameters, GeneratorType) or inspect.getgeneratorstate(parameters) != inspect.GEN_CREATED:
        return None
    if (record := takeover.find_or_adopt(_listings.get(parameters))) is not None:
        upkeep.follow_groups(record)
    return record


def _owner(params: list[Any]) -> OptimizerRecord | None:
    """The record of an optimizer that, when last seen, updated these tensors and no others."""
    for record in session.current.records:
        ids = record.table.updated_ids
        if len(params) == len(ids) and id(params[0]) in ids and set(map(id, params)) == ids:
            return record
    return None


def _clip(record: OptimizerRecord, max_norm: float | None) -> Tensor | None:
    """None wherever torch's result would differ by more than rounding, or ours would come no sooner."""
    usual = step.fuses_stock(record) and record.stash.phase is Phase.UNSCALED and not record.table.has_repeats
    usual = usual and not record.sharding
    if max_norm is None or not max_norm >= 0 or not usual or not kernels.is_batched(record.table.device):
        return None
    grads = clipping.visible_grads([record])
    if not grads and record.master_grads.norms is None:
        return None
    if (
        set(map(type, grads)) - {Tensor}
        or tensor_lists.dtypes(grads) - {torch.float32}
        or not tensor_lists.all_dense(grads)
    ):
        return None
    return clipping.clip([record], grads, max_norm)
