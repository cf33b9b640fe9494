"""What the training loop tells its listeners: warnings, graph capture, diagnosis and `shim check`.

The loop never asks a listener anything, so taking one away changes no result.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn


@dataclass
class BackwardPass:
    """One `scale_loss` block, or one call of `amp.grad`."""

    loss: Tensor  #: unscaled, in float32
    scaled_loss: Tensor
    scale: float | Tensor
    records: Sequence[Any]  #: the `OptimizerRecord` of each optimizer that was named
    models: Sequence[nn.Module] = ()  #: whose gradients are unscaled too, though no optimizer owns them
    delayed: bool = False  #: its gradients stay scaled, by `delay_unscale`
    #: Of `amp.grad`: its inputs and their scaled gradients. None for a block, whose gradients are in `.grad`.
    returned: tuple[Sequence[Any], Sequence[Tensor | None]] | None = None
    #: Closed when the backward pass is over, for listeners' hooks.
    cleanup: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def is_scaled(self) -> bool:
        return any(record.scalers[0].static_value != 1 for record in self.records)

    def trained(self) -> list[Tensor]:
        """The tensors whose gradients a block unscales."""
        params = [param for record in self.records for param in record.table.trained]
        return params + [leaf for model in self.models for leaf in trained_leaves(model)]

    def scaled_grads(self) -> tuple[Sequence[Any], Sequence[Tensor | None]]:
        """The tensors that this pass trains, and their gradients. Valid in `backward_done`."""
        if self.returned is not None:
            return self.returned
        params = self.trained()
        return params, [param.grad for param in params]


def trained_leaves(model: nn.Module) -> list[Tensor]:
    """The model's parameters, and the plain tensors that it trains, such as DARTS's architecture weights."""
    found: list[Any] = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        for value in vars(module).values():
            found += value if isinstance(value, list | tuple) else (value,)
    return list({id(t): t for t in found if isinstance(t, Tensor) and t.requires_grad and t.is_leaf}.values())


class Listener:
    """The life cycle of training, in order. Override what you need. A `record` is an `OptimizerRecord`."""

    def initialized(self, models: Sequence[nn.Module], records: Sequence[Any], policy: Any) -> None:
        """`amp.initialize` has prepared these."""

    def pass_began(self, backward: BackwardPass) -> None:
        """The script is about to get the scaled loss. Earlier passes' gradients are still in place."""

    def backward_done(self, backward: BackwardPass) -> None:
        """The gradients exist, and are still scaled."""

    def pass_ended(self, backward: BackwardPass) -> None:
        """The gradients are unscaled, unless the pass was delayed, and the scale is updated."""

    def pass_failed(self, backward: BackwardPass) -> None:
        """The block raised, and its gradients were dropped."""

    def before_clip(self, params: Sequence[Tensor]) -> None:
        """The gradients of these parameters are about to be clipped by their norm."""

    def before_step(self, record: Any) -> None:
        """The gradients are final, and the update or the skip comes next. Heard after each call of a closure."""

    def after_step(self, record: Any) -> None:
        """The step was taken or skipped. The masters still have their gradients."""

    def zeroed(self, record: Any) -> None:
        """The script has given up this optimizer's gradients, or some of them."""

    def skips_seen(self, earlier: list[int], now: list[int]) -> None:
        """The host has learnt of further skips. Both are a `SkipState`'s slots."""

    def warned(self, message: str) -> None:
        """shim is about to give this warning."""


#: Replaced, never changed in place, since another thread may be going through it.
listeners: tuple[Listener, ...] = ()


def add(listener: Listener) -> None:
    global listeners
    listeners = (*listeners, listener)


def remove(listener: Listener) -> None:
    global listeners
    listeners = tuple(other for other in listeners if other is not listener)


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    add(listener)
    try:
        yield
    finally:
        remove(listener)


def tell(event: str, *details: Any) -> None:
    for listener in listeners:
        getattr(listener, event)(*details)


@contextlib.contextmanager
def around_pass(backward: BackwardPass) -> Iterator[None]:
    try:
        with backward.cleanup:
            tell("pass_began", backward)
            yield
    except BaseException:
        tell("pass_failed", backward)
        raise
    tell("pass_ended", backward)


_LIBRARIES = (os.path.dirname(os.path.dirname(__file__)) + os.sep, torch.__path__[0] + os.sep, contextlib.__file__)


def warn_at_caller(message: str) -> None:
    """Warn, pointing at the script's line and not at shim's or torch's."""
    tell("warned", message)
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
