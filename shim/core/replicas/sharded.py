"""What keeps ranks in agreement when each holds a part of the model: `fully_shard`, FSDP and other DTensors."""

from __future__ import annotations

import weakref
from collections.abc import Sequence, Set

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shim.core.policy import HALVES, OptionError, Policy
from shim.core.replicas import shards
from shim.core.weights.table import ParamTable
from shim.torch_private import fsdp


class Sharding:
    """One optimizer's sharded parameters. False if it has none."""

    def __init__(self, table: ParamTable | None = None) -> None:
        self.table, params = table, [] if table is None else table.trained
        layouts = {id(p): found for p in params if (found := shards.layout(p))} if shards.any_sharded(params) else {}
        self.ids = set(layouts)
        #: Those whose gradients FSDP never accumulates.
        self.overwritten_ids = {
            key for key, found in layouts.items() if found.wrapper and fsdp.flat_overwrites_grads(found.wrapper())
        }
        #: The process groups that must agree on an overflow, each with the device on which it communicates.
        self.groups = {
            group: found.device
            for found in layouts.values()
            for group in found.split_over + found.repeated_over
            if dist.get_world_size(group) > 1
        }
        self._wrappers = list({id(ref): ref for found in layouts.values() if (ref := found.wrapper)}.values())
        units = fsdp.fully_shard_units() if layouts else []
        self._units = [weakref.ref(unit) for unit, members in units if not self.ids.isdisjoint(map(id, members))]

    def __bool__(self) -> bool:
        return bool(self.ids)

    def keeps_grads_back(self) -> bool:
        """Whether FSDP is under `no_sync`, and so has not put this pass's gradients into `.grad`."""
        return any(
            not reduces(owner)
            for reduces, references in ((fsdp.flat_reduces, self._wrappers), (fsdp.unit_reduces, self._units))
            for reference in references
            if (owner := reference()) is not None
        )

    def agree_on(self, flag: Tensor) -> None:
        """Set the flag on every rank if it is set on any."""
        for group, device in self.groups.items():
            dist.all_reduce(message := flag.to(device), dist.ReduceOp.MAX, group)
            flag.copy_(message)


def is_sharded(model: nn.Module) -> bool:
    """By its modules too, since `fully_shard` shows whole parameters between a forward and its backward."""
    if not shards.running():
        return False
    return any(map(fsdp.is_fully_sharded, model.modules())) or shards.any_sharded(list(model.parameters()))


def require_float32_weights(policy: Policy) -> None:
    """For a model that is known to be sharded."""
    if policy.masters or policy.model_dtype in HALVES:
        level, half = ("O4", "bfloat16") if policy.model_dtype == torch.bfloat16 else ("O1", "float16")
        raise OptionError(
            f"A sharded model can't be trained at {policy.level}: FSDP manages its weights, so shim can neither make "
            f"them half nor keep masters. Use {level}, with FSDP's own mixed-precision policy for half weights: "
            f"fully_shard(..., mp_policy=MixedPrecisionPolicy(param_dtype=torch.{half}, reduce_dtype=torch.float32)), "
            "or FullyShardedDataParallel(..., mixed_precision=MixedPrecision(...)) with the same two arguments."
        )


class Membership:
    """Which of an optimizer's parameters each model had at `initialize`. Sharding it later replaces them."""

    def __init__(self, models: Sequence[nn.Module] = (), trained_ids: Set[int] = frozenset()) -> None:
        self._members = [
            (weakref.ref(model), {id(param) for param in model.parameters()} & trained_ids)
            for model in (models if shards.running() else ())
        ]

    def require_intact(self, unsharded_ids: Set[int], policy: Policy) -> None:
        """Of the sharded parameters it says nothing, since a forward takes those off their modules for a while."""
        for reference, members in self._members:
            if (model := reference()) is None or not is_sharded(model):
                continue
            if (members & unsharded_ids).difference(map(id, model.parameters())):
                require_float32_weights(policy)
                raise OptionError(
                    "The model was sharded after amp.initialize, and has new parameters that the optimizer would never "
                    "train. Shard the model first, then build the optimizer, then call amp.initialize."
                )
        self._members = []
