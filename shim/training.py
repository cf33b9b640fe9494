"""What a training loop calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shim import arguments
from shim.core import attach, clipping, passes, session, setup, stock_clipping
from shim.core.capture import CapturedStep
from shim.core.policy import OptionError
from shim.kernels.settings import Slot


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"The loss must be a tensor, not {type(loss).__name__}. Add up several losses first.")


def _bypassed(optimizers: list[Any], bindings: list[Any]) -> bool:
    """Whether these optimizers, or with none the process, were initialized with `enabled=False`."""
    if 0 < len(bindings) < len(optimizers) and any(attach.peek(optimizer) is None for optimizer in optimizers):
        raise OptionError(
            "Some of these optimizers were initialized with enabled=False, and would get scaled gradients. "
            "Give them a loss of their own, or initialize all of them alike."
        )
    return not bindings and (bool(optimizers) or not session.current.enabled)


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: nn.Module | None = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield `loss.float()` times the loss scale, for you to call `backward` on.

    On exit the gradients are unscaled and added to those of earlier passes. If they overflowed, the scale is
    lowered and the next step of each of `optimizers` is skipped.

    `loss_id` picks one of the `num_losses` scalers. `model` has its gradients unscaled too, for a model that no
    optimizer owns. `delay_unscale` leaves the gradients scaled until a later pass without it.
    `delay_overflow_check` unscales them, but neither moves the scale nor skips a step.
    """
    arguments.require_initialized("scale_loss")
    given = arguments.optimizers(optimizers)
    bindings = arguments.bindings("scale_loss", given)
    if _bypassed(given, bindings):
        yield loss
        return
    _check_loss(loss)
    scaler, models = arguments.scaler(bindings, loss_id), arguments.models(model, "model")
    if not bindings and not models:
        raise OptionError("amp.scale_loss got no optimizer and no model, so nothing would be unscaled. Pass either.")
    if any(binding.fuses_stock for binding in bindings):
        stock_clipping.install(master_params)
    with passes.scaled(loss, scaler, bindings, models, delay_unscale, delay_overflow_check) as scaled:
        yield scaled


def grad(loss: Tensor, inputs: Any, optimizers: Any = (), loss_id: int = 0, **autograd_options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad` with loss scaling. The gradients come back unscaled, in float32 for half inputs.

    An overflow lowers the scale and skips the next step of each of `optimizers`.
    """
    given = arguments.optimizers(optimizers)
    bindings = arguments.bindings("grad", given)
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if _bypassed(given, bindings):
        return torch.autograd.grad(loss, inputs, **autograd_options)
    _check_loss(loss)
    return passes.grad(loss, inputs, arguments.scaler(bindings, loss_id), bindings, autograd_options)


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that the optimizer updates, in order: float32 masters in place of half parameters."""
    given = arguments.optimizers(optimizer)
    for binding in map(attach.find, given):
        if binding is not None and binding.policy.masters:
            binding.show_masters()
    yield from setup.parameters_of(given)


def clip_grad_norm_(
    optimizer: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), ...)`, on shim's kernels. Returns the total norm.

    Several optimizers are clipped as one. Only the 2-norm without `error_if_nonfinite` takes the fast path.
    """
    given = arguments.optimizers(optimizer)
    if not float(max_norm) >= 0:
        raise OptionError(f"max_norm={max_norm!r} is not valid. Pass a number that is not negative.")
    bindings = arguments.bindings("clip_grad_norm_", given)
    _bypassed(given, bindings)
    return clipping.clip_norm(given, bindings, float(max_norm), float(norm_type), error_if_nonfinite)


def weights_to_masters(optimizer: Any) -> None:
    """Call after editing half weights through `.data`. Elements that did not change keep their master's precision."""
    for binding in arguments.bindings("weights_to_masters", arguments.optimizers(optimizer)):
        binding.refresh().follow(everything=True)


def masters_to_weights(optimizer: Any) -> None:
    """Call after editing masters, to have the model use them before the next step."""
    for binding in arguments.bindings("masters_to_weights", arguments.optimizers(optimizer)):
        binding.masters_to_weights()


@dataclass(frozen=True)
class Status:
    """How one optimizer's training stands. The counts start at `initialize`."""

    loss_scale: float
    steps_taken: int
    steps_skipped: int
    last_step_skipped: bool


def status(optimizer: Any, loss_id: int = 0) -> Status:
    """The loss scale and the optimizer's step counts, for loggers and schedulers. Waits for the device.

    With `enabled=False` the scale is 1 and steps are not counted.
    """
    bindings = arguments.bindings("status", arguments.optimizers([optimizer]))
    if not bindings:
        return Status(1.0, 0, 0, False)
    scale, slots = arguments.scaler(bindings, loss_id).value, bindings[0].ledger.read()
    return Status(scale, slots[Slot.TAKEN], slots[Slot.SKIPPED], slots[Slot.STREAK] > 0)


def capture(step: Callable[..., Any], warmup: int = 3, enabled: bool = True) -> Callable[..., Any]:
    """Run a training step as a CUDA graph.

    `step` takes CUDA tensors, does everything from `zero_grad` to `optimizer.step`, and may return tensors. Each call
    of the result is one such step: the first `warmup` calls for each input shape run it, later ones replay it.
    Skips, the loss scale and the optimizers' settings stay live. Python code inside `step` is not replayed, so keep
    schedulers, logging and `.item()` outside. With `enabled=False`, `step` comes back as it is.
    """
    warmup = arguments.integer("warmup", warmup, 1)
    if not enabled:
        return step
    if not torch.cuda.is_available():
        raise RuntimeError("amp.capture needs a CUDA device. Pass enabled=torch.cuda.is_available() to do without.")
    return CapturedStep(step, warmup)
