"""torch's operations on whole lists of tensors. On a GPU, each launches a few kernels for a list of one dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

Operation = Callable[..., Any]

add: Operation = torch._foreach_add
add_: Operation = torch._foreach_add_
copy_: Operation = torch._foreach_copy_
mul: Operation = torch._foreach_mul
mul_: Operation = torch._foreach_mul_
norm: Operation = torch._foreach_norm

#: GradScaler's: sets a float32 scalar to 1 if an element is not finite, and multiplies by another.
check_and_multiply_: Operation = torch._amp_foreach_non_finite_check_and_unscale_

#: What torch.optim calls for `fused=True`. They take their tensors' layouts on trust.
fused_adam_: Operation = torch._fused_adam_
fused_adamw_: Operation = torch._fused_adamw_
fused_sgd_: Operation = torch._fused_sgd_

_TensorGuards: Operation = torch._C._dynamo.guards.TensorGuards


def is_unwritten(view: torch.Tensor) -> bool:
    """Whether the version counter of this `.data`, which has one of its own, is known to be still at zero."""
    return not view.is_inference() and view._version == 0


def matcher(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A quick test of whether its arguments are as these strided tensors are now, in all but values and addresses.

    It keeps no tensor alive, and fails for arguments that hold one tensor twice.
    """
    return _TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
