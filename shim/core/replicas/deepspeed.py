"""DeepSpeed's "amp" mode, whose engine averages the model's own gradients after `scale_loss` has ended.

That is right for float32 weights, once the ranks agree on overflows. It comes too late for masters.
"""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch.distributed as dist

from shim.core.policy import OptionError, Policy, ScalePolicy
from shim.core.replicas import shards

_ENGINE = "deepspeed.runtime.engine"
_REMEDY = 'In the DeepSpeed config, replace "amp" with its own "fp16" or "bf16" mode'


def calling_engine() -> Any:
    """The engine that is calling `amp.initialize`, if it has other ranks. It passes nothing that leads to it."""
    if _ENGINE not in sys.modules or not shards.running() or dist.get_world_size() == 1:
        return None
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals.get("__name__") == _ENGINE)
    return next((frame.f_locals.get("self") for frame in frames), None)


def check(policy: Policy, scaling: ScalePolicy) -> None:
    if (engine := calling_engine()) is None:
        return
    if policy.masters:
        raise OptionError(
            f"DeepSpeed can't train at {policy.level} on several ranks: it averages the half gradients after the "
            f"master weights have taken theirs, so the ranks would drift apart. {_REMEDY}, or use O1 or O4."
        )
    if engine.pipeline_parallelism and scaling.loss_scale != 1:
        raise OptionError(
            "DeepSpeed's pipeline calls amp.scale_loss on its last stage only, so the other stages' gradients would "
            f"stay scaled. {_REMEDY}, or use O4, which has no loss scale."
        )
