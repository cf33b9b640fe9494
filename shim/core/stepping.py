"""`step` of an initialized optimizer: skip after an overflow, update the masters, copy them down."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from typing import Any

import torch

from shim.core import casts, ledger, recording, stock
from shim.core.binding import Binding
from shim.core.fused import FusedOptimizer
from shim.core.updates import Step


class _Overflow(BaseException):
    """Leaves an optimizer's step from inside its closure. No Exception, so that the optimizer can't swallow it."""


def step(
    binding: Binding, own_step: Callable[..., Any], pristine: bool, caller: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Step `caller`, the optimizer or a wrapper of it. `pristine` says that `own_step` is still its class's."""
    if binding.stepping:  # a wrapper has reached the optimizer inside it
        return own_step(caller, *args, **kwargs)
    closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
    only_closure = all(argument is closure for argument in (*args, *kwargs.values()))
    recording.note(binding.optimizer, stepped=True)
    binding.stepping = True
    try:
        if pristine and only_closure and _is_fusable(binding, caller):
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            _prepare(binding)
            if not _fused_step(binding):
                _own_step(binding, lambda: own_step(caller))
        elif closure is None:
            _prepare(binding)
            loss = _own_step(binding, lambda: own_step(caller, *args, **kwargs))
        elif "closure" in kwargs:
            loss = _closure_step(binding, closure, lambda f: own_step(caller, *args, **{**kwargs, "closure": f}))
        else:
            loss = _closure_step(binding, closure, lambda f: own_step(caller, f, *args[1:], **kwargs))
    finally:
        binding.stepping = False
    binding.ledger.finish_step()
    try:
        binding.skip_run.check(binding.ledger, binding.roster)
    finally:  # the warning may have been made an error
        binding.clear_master_grads_after_step()
        binding.ranks.after_step()
    return loss


def _is_fusable(binding: Binding, caller: Any) -> bool:
    if caller is not binding.optimizer or hasattr(caller, "found_inf"):  # GradScaler is in charge of this step
        return False
    if isinstance(caller, FusedOptimizer):
        return inspect.unwrap(type(caller).step) is inspect.unwrap(FusedOptimizer.step)
    return type(caller) in stock.CLASSES and binding.fuses_stock


def _prepare(binding: Binding) -> None:
    binding.require_unscaled("optimizer.step()")
    binding.refresh()
    binding.drop_spent_grads(before_pass=False)
    binding.check_shared_grads()
    if binding.is_left_out:
        binding.strays.before_step()
    binding.halves.before_step(binding.roster, binding.master_grads)


def _fused_step(binding: Binding) -> bool:
    """Update by our kernels, which obey the skip mark themselves. False if they don't cover this optimizer."""
    optimizer, roster, marks = binding.optimizer, binding.roster, binding.ledger
    skip = marks.mark if marks.at_risk else None
    if skip is not None and ledger.free_to_read(skip.device):
        if marks.skip_pending():
            return True
        skip = None
    master_grads = binding.master_grads.read()
    plan = Step.over(roster.parts, skip, master_grads=master_grads, master_factor=binding.master_grads.factor)
    with torch.no_grad():
        if isinstance(optimizer, FusedOptimizer):
            optimizer.fused_update(plan)
        elif not roster.has_repeats and stock.covers(optimizer, plan, binding.master_grads.hidden):
            stock.update(optimizer, plan)
        else:
            return False
    roster.copy_down_after_step(master_grads, fused=True)
    return True


def _must_skip(binding: Binding) -> bool:
    if binding.ledger.at_risk and recording.capturing(binding.roster.device):
        raise RuntimeError(
            f"This {type(binding.optimizer).__name__} takes its own step, so the host decides whether to skip it, and "
            "a CUDA graph can't capture that. Use shim.optimizers, or torch.optim.SGD, Adam or AdamW without "
            f"{', '.join(stock.UNCOVERED)}, or a static loss_scale."
        )
    return binding.ledger.skip_pending()


def _own_step(binding: Binding, run: Callable[[], Any]) -> Any:
    if _must_skip(binding):
        return None
    binding.master_grads.reveal()  # TorchScript and C++ read `.grad` without our hearing of it
    with casts.suspended():
        result = run()
    binding.copy_down_after_step()
    return result


def _closure_step(binding: Binding, closure: Callable[[], Any], run: Callable[[Callable[[], Any]], Any]) -> Any:
    """The optimizer evaluates the closure when and as often as it likes. An overflow in any of them undoes the step."""
    binding.refresh()
    losses: list[Any] = []
    undo = _checkpoint(binding)

    def evaluate() -> Any:
        if undo is not None:  # the optimizer may have moved the masters
            binding.copy_down_after_step()
        if losses:
            binding.master_grads.clear()
        with casts.resumed():
            losses.append(closure())
        _prepare(binding)
        if _must_skip(binding):
            raise _Overflow
        binding.master_grads.reveal()
        return losses[-1]

    try:
        with casts.suspended():
            result = run(evaluate)
            if not losses and _must_skip(binding):  # it never called the closure, and so went ahead unchecked
                raise _Overflow
    except _Overflow:
        if undo is not None:
            undo()
            binding.copy_down_after_step()
        return losses[0] if losses else None
    binding.copy_down_after_step()
    return result


def _checkpoint(binding: Binding) -> Callable[[], None] | None:
    """A way back to the present weights, unless the optimizer is known to evaluate once, before it changes any."""
    optimizer = binding.optimizer
    searches = isinstance(optimizer, torch.optim.LBFGS)
    if not searches and not binding.wrappers and type(optimizer).__module__.startswith("torch.optim"):
        return None
    params = [p for p in binding.roster.masters + binding.roster.direct if p.requires_grad]
    values = [param.detach().clone() for param in params]
    states = {key: copy.deepcopy(state) for key, state in optimizer.state.items()} if searches else None

    def undo() -> None:
        for param, value in zip(params, values, strict=True):
            param.detach().copy_(value)
        if states is not None:
            optimizer.state.clear()
            optimizer.state.update(states)

    return undo
