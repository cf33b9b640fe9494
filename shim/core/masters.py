"""The float32 master of a half weight: one per weight, whichever optimizers share it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shim.core.policy import HALVES
from shim.torch_private.optim import allow_foreach
from shim.torch_private.tensors import get_grad, set_grad

_masters = WeakIdKeyDictionary()  # weight -> Master
_unrounded = WeakIdKeyDictionary()  # weight -> its float32 value, until an optimizer needs a master
_loaded = WeakIdKeyDictionary()  # weights whose master came from a checkpoint
_watchers: dict[int, weakref.WeakMethod[Callable[[], None]]] = {}


class Master(nn.Parameter):
    """A parameter that reports the use of its `.grad`.

    While nobody has looked at the gradients, the norms found when unscaling still hold, and clipping can wait
    for the optimizer's kernel. That saves two passes over memory.
    """

    weight: weakref.ref[Tensor]

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        if _watchers:
            alert_watchers()
        return get_grad(self)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if _watchers:
            alert_watchers()
        set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _link, (self.weight(), self.data, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return _link(copy.deepcopy(self.weight(), memo), self.data.clone(), self.requires_grad)


allow_foreach(Master)


def watch(callback: Callable[[], None]) -> None:
    """Call this bound method once, before the next use of any master's `.grad`."""
    key = id(callback.__self__)  # type: ignore[attr-defined]
    _watchers[key] = weakref.WeakMethod(callback, lambda _: _watchers.pop(key, None))


def alert_watchers() -> None:
    while _watchers:
        if callback := _watchers.popitem()[1]():
            callback()


def _link(weight: Tensor | None, value: Tensor, requires_grad: bool) -> nn.Parameter:
    """Make `value` the master of `weight`. Pickles refer to this function by name."""
    if weight is None:
        return nn.Parameter(value, requires_grad)
    master = _masters[weight] = Master(value, requires_grad)
    master.weight = weakref.ref(weight)
    _unrounded.pop(weight, None)
    return master


def remember(weight: Tensor, unrounded: Tensor) -> None:
    """Keep the value that a weight had before it was cast, for its master to start from."""
    _unrounded[weight] = unrounded.detach()


def park(weight: Tensor) -> None:
    """Move a remembered value to the host: no optimizer owns this weight yet, and perhaps none ever will."""
    if (value := _unrounded.get(weight)) is not None and not value.is_meta:
        _unrounded[weight] = value.to("cpu")


def _kept(weight: Tensor) -> Tensor | None:
    kept = _masters.get(weight)
    if kept is None:
        kept = _unrounded.get(weight)
    usable = kept is not None and kept.shape == weight.shape and not kept.is_meta
    return kept.detach() if usable else None


def full_precision(weight: Tensor) -> Tensor:
    """The weight in float32, in its own layout: the master's value wherever that rounds to it."""
    kept, rounded = _kept(weight), weight.detach()
    if kept is None:
        return rounded.float()
    kept = kept.to(rounded.device, torch.float32)
    value = torch.empty_like(rounded, dtype=torch.float32)
    return torch.where(kept.to(rounded.dtype) == rounded, kept, rounded.float(), out=value)


def load(weight: Tensor, value: Tensor) -> None:
    """Give the master, if there is one, a checkpoint's unrounded value."""
    if (kept := _kept(weight)) is not None:
        kept.copy_(value.detach())
        _loaded[weight] = True


def stand_in(key: Any) -> Any:
    """The master of `key`, if it is a weight that has one, else `key`."""
    return _masters.get(key, key) if isinstance(key, Tensor) and key.dtype in HALVES else key


def for_optimizer(param: Tensor) -> Tensor:
    """What an optimizer should update for this parameter: a half one's master, made if need be."""
    master = stand_in(param)
    return _link(param, full_precision(param), param.requires_grad) if master.dtype in HALVES else master


def has_master(weight: Tensor) -> bool:
    return weight in _masters or weight in _unrounded


def round_unless_loaded(weight: Tensor) -> None:
    """Drop the digits that only this process knows, since no checkpoint gave them."""
    if weight not in _loaded and (kept := _kept(weight)) is not None:
        kept.copy_(weight.detach())


def follow(weight: Tensor, master: Tensor, before: Tensor | None = None) -> bool:
    """Bring the master in line with its weight. Returns whether that took a new device, shape or layout.

    Where the weight is still as it was `before`, the master stands, even if it was edited itself.
    """
    value = full_precision(weight)
    master.requires_grad_(weight.requires_grad)
    if (master.device, master.shape, master.stride()) != (value.device, value.shape, value.stride()):
        alert_watchers()
        grad = get_grad(master) if master.shape == value.shape else None
        set_grad(master, None)
        master.data = value
        set_grad(master, grad if grad is None or grad.is_sparse else torch.empty_like(value).copy_(grad))
        return True
    if before is not None:
        value = torch.where(weight.detach() == before, master.detach(), value)
    master.detach().copy_(value)
    return False
