"""The kernels in plain torch, for an install without the extension and for what the extension doesn't take.

Launching an operation costs more than running it on one tensor, so both ways to run a call work on many at once.
"""

from __future__ import annotations

import torch
from torch import Tensor

from shim.kernels import backend
from shim.kernels.plain import multi_tensor, stacked
from shim.kernels.plain.call import Call
from shim.kernels.plain.rules import RULES
from shim.torch_private.autocast import without_casts

__all__ = ["RULES", "Call", "apply", "may_wait"]


def may_wait(device: torch.device) -> bool:
    """Whether to read a flag on the host, as GradScaler does. To obey it on the device takes many more operations."""
    if backend.is_native(device):  # the few rows that the extension left must not stall the rest
        return False
    return device.type != "cuda" or not torch.cuda.is_current_stream_capturing()


@torch.no_grad()
def apply(call: Call) -> Tensor | None:
    """Run the call, and return its sums if it asks for them."""
    if call.skip is not None and not call.sums and may_wait(call.skip.device):
        if call.skip:
            return None
        call = call._replace(skip=None)
    run = multi_tensor.choose(call)
    with without_casts():  # at O1 their rules would run in Python, and find nothing to do
        return run() if run else stacked.run(call)
