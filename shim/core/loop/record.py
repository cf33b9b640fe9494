"""Everything that shim keeps for one initialized optimizer, and how to find it."""

from __future__ import annotations

import enum
import threading
import weakref
from dataclasses import dataclass, field
from typing import Any

from shim.core.grads.master_grads import MasterGrads
from shim.core.grads.shared import SharedParams
from shim.core.grads.stash import GradStash
from shim.core.grads.zeroing import Zeroing
from shim.core.policy import Policy
from shim.core.replicas.ddp import DDPReplicas
from shim.core.replicas.sharded import Membership, Sharding
from shim.core.scaling.scaler import LossScaler
from shim.core.scaling.skips import SkipState
from shim.core.weights.sync import MasterSync
from shim.core.weights.table import ParamTable

RECORD = "_shim_record"  #: the attribute of an optimizer, and of each of its wrappers


class Stage(enum.Enum):
    BETWEEN_STEPS = enum.auto()
    UPDATING = enum.auto()  #: inside `step`
    IN_CLOSURE = enum.auto()  #: inside `step`, which has called back into the script
    STEP_FAILED = enum.auto()  #: `step` raised. Its gradients serve another try, but no later step


@dataclass(eq=False)
class OptimizerRecord:
    """Owned by its optimizer, which it refers to weakly: dropping an optimizer frees its memory at once."""

    owner: weakref.ref[Any]
    policy: Policy
    scalers: list[LossScaler]
    loss_count: int  #: as given to `initialize`
    table: ParamTable
    sync: MasterSync
    master_grads: MasterGrads
    skips: SkipState
    stash: GradStash = field(default_factory=GradStash)
    zeroing: Zeroing = field(default_factory=Zeroing)
    shared: SharedParams = field(default_factory=SharedParams)
    replicas: DDPReplicas = field(default_factory=DDPReplicas)
    sharding: Sharding = field(default_factory=Sharding)
    membership: Membership = field(default_factory=Membership)
    #: Wrappers, such as LARC or Lookahead, that share the optimizer's parameter groups.
    wrappers: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    stage: Stage = Stage.BETWEEN_STEPS
    #: While hooks or a proxy may still read the masters' gradients: whether a step has ended, and left them to clear.
    clear_pending: bool | None = None
    thread: int = field(default_factory=threading.get_ident)  #: of its latest pass, or else of `initialize`

    @property
    def optimizer(self) -> Any:
        return self.owner()


def is_optimizer(candidate: Any) -> bool:
    has_step = callable(getattr(candidate, "step", None))
    return has_step and hasattr(candidate, "__dict__") and isinstance(getattr(candidate, "param_groups", None), list)


def wrapper_chain(optimizer: Any) -> list[Any]:
    """The optimizer, then each one inside it that has the same parameter groups."""
    found = [optimizer]
    groups = list(map(id, optimizer.param_groups))
    for layer in found:
        for value in vars(layer).values():
            is_inner = not isinstance(value, type) and is_optimizer(value) and all(value is not f for f in found)
            if is_inner and list(map(id, value.param_groups)) == groups:
                found.append(value)
                break
    return found


def find(optimizer: Any) -> OptimizerRecord | None:
    """The record of an optimizer, or of the one that it wraps."""
    return next((vars(layer)[RECORD] for layer in wrapper_chain(optimizer) if RECORD in vars(layer)), None)
