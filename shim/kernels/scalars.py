"""Bookkeeping on device scalars, each in the extension and in plain torch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from shim.kernels import backend, plain
from shim.kernels.settings import RING_SIZE, Counter, ScaleSettings, Slot
from shim.torch_private.autocast import without_casts


def clear_flag(flag: Tensor) -> None:
    """`flag.zero_()`, through less code: after a backward pass, none of torch's is in the processor's cache."""
    if backend.is_native(flag.device):
        backend.extension.clear_flag(flag)
    else:
        flag.zero_()


def update_scale(
    scale: Tensor, counters: Tensor, overflow: Tensor, loss: Tensor, ledgers: Sequence[Tensor], settings: ScaleSettings
) -> bool:
    """End a pass: count it, move a dynamic scale, and on overflow mark each ledger's next step to be skipped.

    Returns False if the host knows that this pass has marked none.
    """
    device = scale.device
    overflow, loss = overflow.to(device), loss.to(device)
    near = [ledger.to(device) for ledger in ledgers]
    if backend.is_native(device):
        backend.extension.update_scale(scale, counters, overflow, loss, tuple(near), *settings)
    elif not settings.dynamic or _is_uneventful(counters, overflow, settings):
        counters[Counter.CLEAN].add_(1)
        return False
    else:
        _update_scale(scale, counters, overflow.reshape(()) != 0, ~loss.reshape(()).isfinite(), near, settings)
    for ledger, copy in zip(ledgers, near, strict=True):
        if copy is not ledger:
            ledger.copy_(copy)
    return settings.dynamic


def _is_uneventful(counters: Tensor, overflow: Tensor, rule: ScaleSettings) -> bool:
    """Whether the host can see that this pass leaves the scale and the ledgers alone, as nearly all do."""
    if not plain.may_wait(counters.device) or overflow.item():
        return False
    clean, bottomed = counters.tolist()
    return not bottomed and clean + 1 < rule.window


def _update_scale(
    scale: Tensor, counters: Tensor, overflow: Tensor, bad_loss: Tensor, ledgers: list[Tensor], rule: ScaleSettings
) -> None:
    clean = counters[Counter.CLEAN] + 1
    lowered = torch.where(bad_loss, (scale / 2).maximum(scale.clamp(max=rule.neutral)), scale / 2).clamp(min=rule.floor)
    kept = torch.where(counters[Counter.BOTTOMED] != 0, scale.clamp(min=rule.neutral), scale)
    grows = clean >= rule.window
    counters[Counter.BOTTOMED].copy_(overflow & (scale <= rule.floor))
    counters[Counter.CLEAN].copy_(torch.where(overflow | grows, 0, clean))
    scale.copy_(torch.where(overflow, lowered, torch.where(grows, (kept * 2).clamp(max=rule.ceiling), kept)))
    bits = scale.reshape(1).view(torch.int32)[0]
    entry = torch.stack([torch.ones_like(bits), torch.full_like(bits, rule.loss_id), bits, bad_loss.int()])
    for ledger in ledgers:
        mine = overflow & ((ledger[Slot.PENDING] == 0) | (ledger[Slot.LOSS_ID] == rule.loss_id))
        ledger[: Slot.TAKEN].copy_(torch.where(mine, entry, ledger[: Slot.TAKEN]))


def finish_step(ledger: Tensor, may_be_marked: bool = True) -> None:
    """End a step: count it as taken or skipped, log a skip, and clear the mark."""
    if backend.is_native(ledger.device):
        backend.extension.finish_step(ledger)
        return
    if not may_be_marked or (plain.may_wait(ledger.device) and not ledger[Slot.PENDING]):
        ledger[Slot.TAKEN].add_(1)
        ledger[Slot.STREAK].zero_()
        return
    skipped = ledger[Slot.PENDING] != 0
    ring = ledger[Slot.RING :].view(RING_SIZE, 2)
    due = skipped & (torch.arange(RING_SIZE, device=ledger.device) == ledger[Slot.SKIPPED] % RING_SIZE)
    ring.copy_(torch.where(due[:, None], ledger[Slot.LOSS_ID : Slot.SCALE + 1], ring))
    ledger[Slot.TAKEN].add_(~skipped)
    ledger[Slot.SKIPPED].add_(skipped)
    ledger[Slot.STREAK].add_(1).mul_(skipped)
    ledger[Slot.PENDING].zero_()


def clip_factor(squared_norms: Sequence[Tensor], max_norm: float) -> tuple[Tensor, Tensor]:
    """The total norm, and the factor by which `torch.nn.utils.clip_grad_norm_` would multiply the gradients."""
    device = squared_norms[0].device
    first, *rest = (part.to(device) for part in squared_norms)
    if not backend.is_native(device):
        with without_casts():
            norm = (torch.cat([first, *rest]) if rest else first).sum().sqrt()
            return norm, (max_norm / (norm + 1e-6)).clamp(max=1.0)
    more = torch.cat(rest) if len(rest) > 1 else rest[0] if rest else None
    norm, factor = first.new_empty(()), first.new_empty(())
    backend.extension.clip_factor(first, more, max_norm, norm, factor)
    return norm, factor
