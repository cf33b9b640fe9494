"""Steps that run backward passes themselves, as `step(closure)` does. An overflow in any of them undoes the step."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from shim.core import casts
from shim.core.loop import update, upkeep
from shim.core.loop.record import OptimizerRecord, Stage


class Overflow(BaseException):
    """Leaves an optimizer's step after a pass inside it. No Exception, so that the optimizer can't swallow it."""


class _Closure:
    """The script's callable, with `before` and `after` round each call. Its attributes show through."""

    def __init__(self, function: Callable[..., Any], around: Callable[[Callable[[], Any]], Any]) -> None:
        self.__wrapped__, self._around = function, around

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(lambda: self.__wrapped__(*args, **kwargs))


def may_be_closure(argument: Any) -> bool:
    return callable(argument) and not isinstance(argument, nn.Module | type)


def call(record: OptimizerRecord, closure: Callable[[], Any]) -> Any:
    """Run the script's closure from inside a step."""
    stage, record.stage = record.stage, Stage.IN_CLOSURE
    try:
        return closure()
    finally:
        record.stage = stage


def after_pass(record: OptimizerRecord) -> None:
    """The optimizer itself has run this pass, with no closure for us to wrap, and is about to use the gradients."""
    if record.stage is Stage.UPDATING:
        _hand_over_grads(record)


def _hand_over_grads(record: OptimizerRecord) -> None:
    update.prepare(record)
    if update.must_skip(record):
        raise Overflow
    record.master_grads.reveal()


def step(record: OptimizerRecord, own_step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The optimizer calls its closures when and as often as it likes."""
    upkeep.follow_edits(record, final=True)
    results: list[Any] = []
    undo = _way_back(record)

    def around(closure: Callable[[], Any]) -> Any:
        if undo is not None:  # the optimizer may have moved the masters
            update.copy_down(record)
        with casts.resumed():
            results.append(call(record, closure))
        _hand_over_grads(record)
        return results[-1]

    def wrapped(argument: Any) -> Any:
        return _Closure(argument, around) if may_be_closure(argument) else argument

    if record.master_grads.hidden:  # from a pass ahead of the step
        record.master_grads.reveal()
    try:
        with casts.suspended():
            result = own_step(*map(wrapped, args), **{name: wrapped(value) for name, value in kwargs.items()})
            if not results and update.must_skip(record):  # it never called the closure, and so went ahead unchecked
                raise Overflow
    except Overflow:
        if undo is not None:
            undo()
            update.copy_down(record)
        return results[0] if results else None
    update.copy_down(record)
    return result


def _way_back(record: OptimizerRecord) -> Callable[[], None] | None:
    """To the present weights, unless the optimizer is known to call its closure once, before it changes any."""
    optimizer = record.optimizer
    searches = isinstance(optimizer, torch.optim.LBFGS)
    if not searches and not record.wrappers and type(optimizer).__module__.startswith("torch.optim"):
        return None
    params = [p for p in record.table.masters + record.table.plain if p.requires_grad]
    values = [param.detach().clone() for param in params]
    # Others change their state last, unless they can start from the gradients of an earlier pass.
    keeps_state = hasattr(optimizer, "state") and (searches or update.must_skip(record))
    states = {key: copy.deepcopy(state) for key, state in optimizer.state.items()} if keeps_state else None

    def undo() -> None:
        for param, value in zip(params, values, strict=True):
            param.detach().copy_(value)
        if states is not None:
            optimizer.state.clear()
            optimizer.state.update(states)

    return undo
