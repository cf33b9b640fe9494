"""What a training loop calls."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shim import arguments, torch_clip_patch
from shim.core import session
from shim.core.loop import backward as passes
from shim.core.loop import clip as clipping
from shim.core.loop import initialize as setup
from shim.core.loop import step as stepping
from shim.core.loop import takeover, upkeep
from shim.core.loop.record import find
from shim.core.policy import OptionError
from shim.core.weights import masters
from shim.graphs.step import CapturedStep
from shim.kernels.settings import Slot
from shim.torch_private.autocast import UntracedEnds, untraced


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise TypeError(f"The loss must be a tensor, not {type(loss).__name__}. Add up several losses first.")


def _bypassed(optimizers: list[Any], records: list[Any]) -> bool:
    """Whether these optimizers, or with none the process, were initialized with `enabled=False`."""
    if 0 < len(records) < len(optimizers) and any(find(optimizer) is None for optimizer in optimizers):
        raise OptionError(
            "Some of these optimizers were initialized with enabled=False, and would get scaled gradients. "
            "Give them a loss of their own, or initialize all of them alike."
        )
    return not records and (bool(optimizers) or not session.current.enabled)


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

    Args:
        loss: A tensor.
        optimizers: Every initialized optimizer that will use these gradients: one, or a list, tuple or dict.
        loss_id: Which of the `num_losses` scales to use.
        model: A model that no optimizer owns, whose gradients are unscaled too.
        delay_unscale: Leave the gradients scaled until a later pass without this option.
        delay_overflow_check: Unscale, but neither move the scale nor skip a step.
    """
    arguments.require_initialized("scale_loss")
    given = arguments.optimizers(optimizers)
    records = arguments.records("scale_loss", given)
    if _bypassed(given, records):
        yield loss
        return
    _check_loss(loss)
    scaler, models = arguments.scaler(records, loss_id), arguments.models(model, "model")
    if not records and not models:
        raise OptionError("amp.scale_loss got no optimizer and no model, so nothing would be unscaled. Pass either.")
    session.current.use(arguments.scalers_of(records))
    if not torch_clip_patch.clip_on_kernels.is_applied and any(map(stepping.fuses_stock, records)):
        torch_clip_patch.clip_on_kernels.apply()  # again, after `handle._deactivate()`
    with UntracedEnds(passes.scaled(loss, scaler, records, models, delay_unscale, delay_overflow_check)) as scaled:
        yield scaled


@untraced
def grad(loss: Tensor, inputs: Any, optimizers: Any = (), loss_id: int = 0, **autograd_options: Any) -> tuple[Any, ...]:
    """`torch.autograd.grad` with loss scaling. The gradients come back unscaled, in float32 for half inputs.

    Args:
        loss: A tensor.
        inputs: The tensor or tensors to differentiate by.
        optimizers: Those whose next step an overflow skips. It also lowers the scale.
        loss_id: Which of the `num_losses` scales to use.
        **autograd_options: For `torch.autograd.grad`, such as `create_graph`.
    """
    given = arguments.optimizers(optimizers)
    records = arguments.records("grad", given)
    inputs = [inputs] if isinstance(inputs, Tensor) else list(inputs)
    if _bypassed(given, records):
        return torch.autograd.grad(loss, inputs, **autograd_options)
    _check_loss(loss)
    return passes.grad(loss, inputs, arguments.scaler(records, loss_id), records, autograd_options)


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that the optimizer updates, in order: float32 masters in place of half parameters.

    Args:
        optimizer: An optimizer, or a list, tuple or dict of them.
    """
    listing = _updated_by(optimizer)
    torch_clip_patch.note_listing(listing, optimizer)
    return listing


def _updated_by(optimizer: Any) -> Iterator[Tensor]:
    given = arguments.optimizers(optimizer)
    _show_masters(given)
    yield from setup.parameters_of(given)


@untraced
def _show_masters(optimizers: Sequence[Any]) -> None:
    for record in map(takeover.find_or_adopt, optimizers):
        if record is not None and record.policy.masters:
            upkeep.show_masters(record)


@untraced
def named_master_params(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """As `model.named_parameters()`, with its float32 master in place of each half parameter that an optimizer has.

    Between `scale_loss` and `step`, `.grad` is the true gradient of each parameter that the block's optimizers own.
    That of any other parameter is still scaled.

    Args:
        model: A model at any level, initialized or not.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"amp.named_master_params takes a model, not {type(model).__name__}, which has no names.")
    named = list(model.named_parameters())
    for record in session.current.records:
        if record.policy.masters and any(id(param) in record.table.trained_ids for _, param in named):
            upkeep.show_masters(record)
    return ((name, masters.master_of(param)) for name, param in named)


@untraced
def clip_grad_norm_(
    optimizer: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), ...)`, on shim's kernels. Returns the total norm.

    Args:
        optimizer: An initialized optimizer. Several, in a list, tuple or dict, are clipped as one.
        max_norm: The norm that the gradients are shrunk to if theirs is larger.
        norm_type: The order of the norm. Any but 2 runs torch's own code.
        error_if_nonfinite: Raise if the norm is not finite, as it is after every overflow. Runs torch's own code.
    """
    given = arguments.optimizers(optimizer)
    if not float(max_norm) >= 0:
        raise OptionError(f"max_norm={max_norm!r} is not valid. Pass a number that is not negative.")
    records = arguments.records("clip_grad_norm_", given)
    _bypassed(given, records)
    return clipping.clip_norm(given, records, float(max_norm), float(norm_type), error_if_nonfinite)


@untraced
def weights_to_masters(optimizer: Any) -> None:
    """Call after editing half weights through `.data`. Elements that did not change keep their master's precision.

    Args:
        optimizer: An initialized optimizer, or a list, tuple or dict of them.
    """
    for record in arguments.records("weights_to_masters", arguments.optimizers(optimizer)):
        upkeep.follow_edits(record, everything=True)


@untraced
def masters_to_weights(optimizer: Any) -> None:
    """Call after editing masters, to have the model use them before the next step.

    Args:
        optimizer: An initialized optimizer, or a list, tuple or dict of them.
    """
    for record in arguments.records("masters_to_weights", arguments.optimizers(optimizer)):
        upkeep.masters_to_weights(record)


@dataclass(frozen=True)
class Status:
    """How one optimizer's training stands. The counts start at `initialize`."""

    loss_scale: float
    steps_taken: int
    steps_skipped: int
    last_step_skipped: bool


@untraced
def status(optimizer: Any, loss_id: int = 0) -> Status:
    """The loss scale and the optimizer's step counts, for loggers and schedulers. Waits for the device.

    With `enabled=False` the scale is 1 and steps are not counted.

    Args:
        optimizer: An initialized optimizer.
        loss_id: Which of the `num_losses` scales to report.
    """
    records = arguments.records("status", arguments.optimizers([optimizer]))
    if not records:
        return Status(1.0, 0, 0, False)
    scale, slots = arguments.scaler(records, loss_id).value, records[0].skips.read()
    return Status(scale, slots[Slot.TAKEN], slots[Slot.SKIPPED], slots[Slot.STREAK] > 0)


def capture(step: Callable[..., Any], warmup: int = 3, enabled: bool = True) -> Callable[..., Any]:
    """Run a training step as a CUDA graph.

    Each call of the result is one step. Skips, the loss scale and the optimizers' settings stay live. Python code
    inside `step` is not replayed, so keep schedulers, logging and `.item()` outside.

    Args:
        step: A function or method that takes CUDA tensors, does everything from `zero_grad` to `optimizer.step`, and
            may return tensors.
        warmup: How many calls for each input shape run `step` itself, before the replays begin.
        enabled: With False, `step` comes back as it is.
    """
    warmup = arguments.integer("warmup", warmup, 1)
    if not enabled:
        return step
    if not torch.cuda.is_available():
        raise RuntimeError("amp.capture needs a CUDA device. Pass enabled=torch.cuda.is_available() to do without.")
    return CapturedStep(step, warmup)
