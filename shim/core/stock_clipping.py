"""`torch.nn.utils.clip_grad_norm_`, run by our kernels when it is given just an initialized optimizer's parameters.

Torch's own makes two tensors and several calls for each parameter, and would reveal the masters' gradients.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, wraps
from types import CodeType, FunctionType, GeneratorType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad

from shim import kernels
from shim.core import alarms, attach, bulk, clipping, session
from shim.core.binding import Binding
from shim.core.gradients import Phase
from shim.core.replacing import replace_body
from shim.torch_private.autocast import uncompiled


def install(master_params: Callable[[Any], Iterator[Tensor]]) -> None:
    """Take effect until `session.restore_torch`, also for names that were imported earlier."""
    if torch.compiler.is_compiling() or session.current.clipping_patch is not None:
        return
    undo = session.current.clipping_patch = ExitStack()
    function = inspect.unwrap(clip_grad.clip_grad_norm_)  # inside its `no_grad`
    if isinstance(function, FunctionType) and function.__globals__ is vars(clip_grad):  # or it is another library's
        replace_body(undo, function, partial(_in_front_of, master_params.__code__))


def _in_front_of(master_params: CodeType, own: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def clip_grad_norm_(
        parameters: Any, max_norm: Any, norm_type: Any = 2.0, error_if_nonfinite: Any = False, foreach: Any = None
    ) -> Tensor:
        if not torch.compiler.is_compiling() and not isinstance(parameters, Tensor):
            usual = foreach is None and not error_if_nonfinite and norm_type == 2
            parameters, norm = _try_kernels(master_params, parameters, float(max_norm) if usual else None)
            if norm is not None:
                return norm
        return own(parameters, max_norm, norm_type, error_if_nonfinite, foreach)

    ours, theirs = (list(inspect.signature(function).parameters) for function in (clip_grad_norm_, own))
    return wraps(own)(clip_grad_norm_) if ours == theirs else own  # a later torch may have further options


@uncompiled
def _try_kernels(master_params: CodeType, parameters: Any, max_norm: float | None) -> tuple[Any, Tensor | None]:
    """The parameters for torch's code, or else the norm that they had. Without `max_norm` they are only listed."""
    binding = _about_to_list(master_params, parameters)
    if binding is not None and (norm := _clip(binding, max_norm)) is not None:
        parameters.close()
        return None, norm
    listed = list(parameters)
    if not listed and isinstance(parameters, GeneratorType):
        # Torch's warning, which from there would name our line and so show only once for the whole script.
        alarms.warn("`parameters` is an empty generator, no gradient clipping will occur.")
    binding = _owner(listed) if listed and binding is None else None
    return listed, None if binding is None else _clip(binding, max_norm)


def _about_to_list(master_params: CodeType, parameters: Any) -> Binding | None:
    """The binding behind a fresh `master_params(optimizer)`, which would reveal the gradients if it were run."""
    if not isinstance(parameters, GeneratorType) or parameters.gi_code is not master_params:
        return None
    if inspect.getgeneratorstate(parameters) != inspect.GEN_CREATED:
        return None
    binding = attach.find(parameters.gi_frame.f_locals["optimizer"])  # type: ignore[union-attr]
    if binding is not None:
        binding.refresh_groups()
    return binding


def _owner(params: list[Any]) -> Binding | None:
    """The binding of an optimizer that, when last seen, updated these tensors and no others."""
    for binding in session.current.bindings:
        ids = binding.roster.ids
        if len(params) == len(ids) and id(params[0]) in ids and set(map(id, params)) == ids:
            return binding
    return None


def _clip(binding: Binding, max_norm: float | None) -> Tensor | None:
    """None wherever torch's result would differ by more than rounding, or ours would come no sooner."""
    usual = binding.fuses_stock and binding.gradients.phase is Phase.UNSCALED and not binding.roster.has_repeats
    if max_norm is None or not max_norm >= 0 or not usual or not kernels.is_native(binding.roster.device):
        return None
    grads = clipping.visible_grads([binding])
    if not grads and binding.master_grads.norms is None:
        return None
    if set(map(type, grads)) - {Tensor} or bulk.dtypes(grads) - {torch.float32} or not bulk.all_dense(grads):
        return None
    return clipping.clip([binding], grads, max_norm)
