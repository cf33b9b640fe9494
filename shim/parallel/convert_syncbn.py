"""Turning a model's batch norms into SyncBatchNorms, with all that their subclasses add."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from shim.parallel.sync_batchnorm import SyncBatchNorm, ranks_in_training
from shim.torch_private.parallel import BatchNormBase

_TORCHS_OWN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm, BatchNormBase)
_BATCH_NORM = inspect.signature(F.batch_norm)


def convert_syncbn_model(
    module: nn.Module, process_group: dist.ProcessGroup | None = None, channel_last: bool = False
) -> nn.Module:
    """Make every batch norm in `module` a SyncBatchNorm, with the same parameters, buffers and hooks.

    An instance of a subclass stays one, and keeps its `forward`. Where that normalizes by the batch, through
    `super().forward` or `F.batch_norm`, the statistics cover all ranks. A frozen batch norm stays frozen.

    Args:
        module: a model, which changes in place, or a single batch norm. Use the result in either case.
        process_group: the ranks that share statistics. By default, all.
        channel_last: the channels are the input's last dimension, not its second.
    """
    for name, part in module.named_modules():
        if isinstance(part, BatchNormBase) and isinstance(part, nn.modules.lazy.LazyModuleMixin):
            raise ValueError(
                f"{repr(name) if name else 'The module'} is a lazy batch norm, which has no size yet. "
                "Run one forward pass before converting."
            )
    module = copy.copy(module) if isinstance(module, BatchNormBase) else module
    for part in module.modules():
        if isinstance(part, BatchNormBase):
            part.__class__ = _synchronized(type(part))  # type: ignore[arg-type]
            vars(part).update(process_group=process_group, channel_last=channel_last)
            vars(part).setdefault("fuse_relu", False)
    return module


@functools.cache
def _synchronized(kind: type[Any]) -> type[Any]:
    if kind in _TORCHS_OWN:
        return SyncBatchNorm
    if issubclass(kind, SyncBatchNorm):
        return kind
    # SyncBatchNorm comes between the subclass and torch's classes, so that `super().forward` reaches it.
    first_of_torchs = next(base for base in kind.__mro__ if base in _TORCHS_OWN)
    bases = _Subclassed, kind, SyncBatchNorm, first_of_torchs
    return type(f"Sync{kind.__name__}", bases, {"_original_class": kind})


class _Subclassed:
    """The first base of a converted subclass."""

    _original_class: type[Any]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if ranks_in_training(self) == 1:
            return forward(*args, **kwargs)
        with _ShareStatistics(self):
            return forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle can't find a class that was made at run time, so it gets the recipe."""
        return _blank, (self._original_class,), self.__getstate__()  # type: ignore[attr-defined]


def _blank(kind: type[Any]) -> Any:
    return object.__new__(_synchronized(kind))  # type: ignore[arg-type]


class _ShareStatistics(TorchFunctionMode):
    """Catches a subclass's own call of `F.batch_norm`, as in timm's BatchNormAct2d."""

    def __init__(self, layer: SyncBatchNorm) -> None:
        super().__init__()
        self.layer = layer

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Tensor:
        if func is F.batch_norm:
            call = _BATCH_NORM.bind(*args, **(kwargs or {}))
            call.apply_defaults()
            if call.arguments.pop("training"):
                return self.layer.normalize_by_batch(**call.arguments)
        return func(*args, **(kwargs or {}))
