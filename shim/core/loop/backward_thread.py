"""Keeps a backward pass on the script's thread.

Autograd would hand it to the GPU's own thread, which must be woken, and whose core has none of the graph cached.
That pays only with several GPUs, whose threads then launch side by side.
"""

from __future__ import annotations

import torch

from shim.core import events
from shim.torch_private.tensors import gpus_in_use


class BackwardThread(events.Listener):
    def pass_began(self, backward: events.BackwardPass) -> None:
        if backward.loss.is_cuda and gpus_in_use() == 1:
            backward.cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))
