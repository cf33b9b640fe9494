"""What one process remembers between calls. It keeps no model or optimizer alive."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch import nn

from shim.core import casts
from shim.core.policy import Policy
from shim.core.scaler import Scaler

if TYPE_CHECKING:
    from shim.core.binding import Binding


@dataclass
class Session:
    #: Of the latest call that made scalers. None before `initialize`.
    policy: Policy | None = None
    enabled: bool = True
    scalers: list[Scaler] = field(default_factory=list)
    verbosity: int = 1
    #: Turn refusals of senseless options into warnings.
    lenient: bool = False
    allow_half_models: bool = False
    fuse_stock: bool = field(default_factory=lambda: os.environ.get("SHIM_FUSE_STOCK") != "0")
    #: Takes our kernels out of torch's `clip_grad_norm_` again. None while they are not in it.
    clipping_patch: ExitStack | None = None
    #: Replaced, never added to, since another thread may be going through it.
    bindings: weakref.WeakSet[Binding] = field(default_factory=weakref.WeakSet)
    #: Optimizers that were initialized with `enabled=False`.
    bypassed: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    #: For naming parameters in messages.
    models: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    #: Called after each backward pass with its loss, its scale, its parameters and their scaled gradients.
    observers: list[Callable[..., None]] = field(default_factory=list)


current = Session()
_lock = threading.Lock()


def add_binding(binding: Binding) -> None:
    with _lock:
        current.bindings = weakref.WeakSet([*current.bindings, binding])


def restore_torch() -> None:
    """Turn the casts off, and put torch's functions back as they were."""
    casts.disable()
    if current.clipping_patch is not None:
        current.clipping_patch.close()
        current.clipping_patch = None


def reset() -> None:
    """Go back to how things were before the first `initialize`."""
    restore_torch()
    vars(current).update(vars(Session()))
