"""Keeps a backward pass on the script's thread.

Autograd would hand it to the GPU's own thread, which must be woken, and whose core has none of the graph cached.
"""

from __future__ import annotations

import torch
import torch.distributed as dist

from shim.core import events
from shim.core.replicas import ddp
from shim.torch_private.autocast import below_compiled_code
from shim.torch_private.tensors import gpus_in_use


def _needs_autograds_threads() -> bool:
    return (
        gpus_in_use() > 1  # their threads launch side by side
        # The thread can change the order of nodes, and so of collectives, on which all ranks must agree.
        or (ddp.running() and dist.get_world_size() > 1)
        # On this thread a checkpoint's second forward would be compiled, and might draw other dropout masks.
        or below_compiled_code()
    )


class BackwardThread(events.Listener):
    def pass_began(self, backward: events.BackwardPass) -> None:
        if backward.loss.is_cuda and not _needs_autograds_threads():
            backward.cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))
