"""The float32 master of a half weight: one per weight, whichever optimizers share it."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shim.core import patching
from shim.core.policy import HALVES
from shim.torch_private.optim import allow_foreach

_WEIGHT = "_shim_weight"  # the attribute of an unpickled master
_masters = WeakIdKeyDictionary()  # weight -> Master
_unrounded = WeakIdKeyDictionary()  # weight -> its float32 value, until an optimizer needs a master
_loaded = WeakIdKeyDictionary()  # weights whose master came from a checkpoint


class Master(nn.Parameter):
    """Stands for a half weight in an optimizer."""

    _shim_half: weakref.ref[Tensor]
    _shim_watcher: weakref.WeakMethod[Callable[[], None]] | None = None

    def __getattr__(self, name: str) -> Any:
        """What scripts note on a parameter, such as `lr_scale`, optimizers read from its master."""
        weight = None if name.startswith(("_shim", "__")) else self._shim_half()
        if weight is None or not hasattr(weight, name):
            raise AttributeError(f"'Parameter' object has no attribute {name!r}")
        return getattr(weight, name)

    def requires_grad_(self, requires_grad: bool = True) -> Master:
        """Freezes or unfreezes the weight too, at once, since the next forward pass must know."""
        for tensor in (self, weight_of(self)):
            Tensor.requires_grad_(tensor, requires_grad)
        return self

    def _is_trained(self) -> bool:
        return Tensor.requires_grad.__get__(weight_of(self))  # type: ignore[attr-defined]

    requires_grad = property(_is_trained, requires_grad_)  # type: ignore[assignment, arg-type]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """As a Parameter that plain PyTorch loads. It remembers its weight, in case the model is in the same file."""
        plain = nn.Parameter(self.data, self.requires_grad)
        vars(plain)[_WEIGHT] = self._shim_half()
        return plain.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        plain, weight = nn.Parameter(self.data.clone(), self.requires_grad), copy.deepcopy(self._shim_half(), memo)
        return plain if weight is None else _link(weight, plain)


class WatchedMaster(Master):
    """A master's class for as long as its watcher wants to hear of any use of `.grad`."""

    @property  # type: ignore[override]
    def grad(self) -> Tensor | None:
        _alert(self)
        return self.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        _alert(self)
        self.grad = value

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad  # type: ignore[assignment]  # torch's older name for it


@patching.row(
    "The list of tensor classes that torch's optimizers batch",
    when="the first master weight",
    why="Torch's optimizers keep their multi-tensor path for the masters.",
)
def _batch_masters(undo: ExitStack) -> None:
    allow_foreach(undo, Master, WatchedMaster)


def watch(masters: list[Any], watcher: weakref.WeakMethod[Callable[[], None]] | None) -> None:
    """Have `watcher` called before the next use of any of these masters' `.grad`. None ends that."""
    for master in masters:
        master.__class__, master._shim_watcher = Master if watcher is None else WatchedMaster, watcher


def _alert(master: Master | None) -> None:
    if master is not None and master._shim_watcher is not None:
        watcher = master._shim_watcher()
        watch([master], None)
        if watcher is not None:
            watcher()


def _link(weight: Tensor, master: Any) -> Master:
    """Make a Parameter the master of `weight`."""
    _batch_masters.apply()
    trainable, itself = master.requires_grad, weakref.ref(master)
    Tensor.requires_grad_(master).register_hook(lambda _: _alert(itself()))  # autograd writes `.grad` without the class
    master.__class__, master._shim_half = Master, weakref.ref(weight)
    _masters[weight] = Tensor.requires_grad_(master, trainable)
    _unrounded.pop(weight, None)
    return master


def remember(weight: Tensor, unrounded: Tensor) -> None:
    """Keep the value that a weight had before it was cast, for its master to start from."""
    _unrounded[weight] = unrounded.detach()


def move_to_host(weight: Tensor) -> None:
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
    if _overwrite(weight, value):
        _loaded[weight] = True


def _overwrite(weight: Tensor, value: Tensor) -> bool:
    if (kept := _kept(weight)) is None:
        return False
    if weight not in _masters:  # the script may still hold this memory, in a state dict from before the cast
        kept = _unrounded[weight] = torch.empty_like(kept)
    kept.copy_(value.detach())
    return True


def master_of(key: Any) -> Any:
    """The master of `key`, if it is a weight that has one, else `key`."""
    return _masters.get(key, key) if isinstance(key, Tensor) and key.dtype in HALVES else key


def weight_of(param: Any) -> Any:
    """The half weight of `param`, if it is a master whose weight still exists, else `param`."""
    weight = param._shim_half() if isinstance(param, Master) else None
    return param if weight is None else weight


def for_optimizer(param: Tensor) -> Tensor:
    """What an optimizer should update for this parameter: a half one's master, made if need be."""
    if (weight := vars(param).pop(_WEIGHT, None)) is not None:
        return _link(weight, param)
    master = master_of(param)
    return _link(param, nn.Parameter(full_precision(param), param.requires_grad)) if master.dtype in HALVES else master


def forget(weight: Tensor) -> None:
    for known in (_masters, _unrounded, _loaded):
        known.pop(weight, None)


def has_master(weight: Tensor) -> bool:
    return weight in _masters or weight in _unrounded


def round_unless_loaded(weight: Tensor) -> None:
    """Drop the digits that only this process knows, since no checkpoint gave them."""
    if weight not in _loaded:
        _overwrite(weight, weight)


def is_alike(first: Tensor, second: Tensor) -> bool:
    return (first.device, first.shape, first.stride()) == (second.device, second.shape, second.stride())


def follow(weight: Tensor, master: Tensor) -> bool:
    """Bring the master in line with its weight. Returns whether that took a new device, shape or layout."""
    value = full_precision(weight)
    master.requires_grad_(weight.requires_grad)
    if not is_alike(master, value):
        grad = master.grad if master.shape == value.shape else None
        master.grad = None
        master.data = value
        master.grad = grad if grad is None or grad.is_sparse else torch.empty_like(value).copy_(grad)
        return True
    master.detach().copy_(value)
    return False
