"""`amp_C`: Apex's multi-tensor operations, on our kernels.

Each takes `(chunk_size, flag, tensor_lists, ...)`, as `multi_tensor_applier` passes them. `chunk_size` has no
effect. `flag` is an int32 tensor of one element, which is set on a non-finite input and never cleared.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shim import kernels

TensorLists = Sequence[Sequence[Tensor]]


def _checked(flag: Tensor, tensor_lists: TensorLists, *names: str) -> list[list[Tensor]]:
    if not isinstance(flag, Tensor) or flag.dtype != torch.int32 or flag.numel() != 1:
        raise TypeError(f"The overflow flag must be an int32 tensor of one element, not {flag!r}.")
    if len(tensor_lists) != len(names) or any(isinstance(tensors, Tensor) for tensors in tensor_lists):
        raise ValueError(f"tensor_lists must hold one list of tensors for each of [{', '.join(names)}].")
    return [list(tensors) for tensors in tensor_lists]


def multi_tensor_scale(chunk_size: int, flag: Tensor, tensor_lists: TensorLists, scale: float) -> None:
    """For the lists [source, target]: target = source * scale."""
    sources, targets = _checked(flag, tensor_lists, "source", "target")
    kernels.axpby(sources, None, targets, float(scale), 0.0, flag)


def multi_tensor_axpby(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, a: float, b: float, arg_to_check: int
) -> None:
    """For the lists [x, y, out]: out = a * x + b * y. The flag speaks of x (0), y (1) or both (-1)."""
    xs, ys, outs = _checked(flag, tensor_lists, "x", "y", "out")
    if arg_to_check not in (0, 1, -1):
        raise ValueError(f"arg_to_check must be 0 (x), 1 (y) or -1 (both), not {arg_to_check!r}.")
    kernels.axpby(xs, ys, outs, float(a), float(b), flag, check_x=arg_to_check != 1, check_y=arg_to_check != 0)


def multi_tensor_l2norm(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The norm of all tensors together, of shape [1], and each one's norm (empty without `per_tensor`)."""
    (tensors,) = _checked(flag, tensor_lists, "x")
    squares = kernels.squared_norms(tensors, flag)
    return squares.sum(0, keepdim=True).sqrt(), squares.sqrt() if per_tensor else squares.new_empty(0)


def multi_tensor_unscale_l2norm(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, inv_scale: Tensor, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """`multi_tensor_l2norm` of the tensors times `inv_scale`. The tensors stay as they are."""
    total, each = multi_tensor_l2norm(chunk_size, flag, tensor_lists, per_tensor)
    factor = inv_scale.to(total).abs().reshape(())
    return total * factor, each * factor


def multi_tensor_adam(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
) -> None:
    """Adam's step number `step` on the lists [gradient, weight, exp_avg, exp_avg_sq]; AdamW's if `mode` is 1.

    As in Apex, the flag is neither read nor set.
    """
    grads, weights, means, variances = _checked(flag, tensor_lists, "gradient", "weight", "exp_avg", "exp_avg_sq")
    if bias_correction and step < 1:
        raise ValueError(f"step counts from 1, and bias correction would divide by zero at {step!r}.")
    settings = kernels.AdamSettings(
        float(lr), 1 - beta1, 1 - beta2, epsilon, weight_decay, bool(mode), bool(bias_correction), step=int(step)
    )
    kernels.adam(grads, weights, means, variances, None, None, settings)


def _unsupported(name: str) -> Callable[..., NoReturn]:
    """Some scripts bind these at import and never call them."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"amp_C.{name} is not supported. Use shim.optimizers.FusedLAMB for the whole step.")

    return refuse


multi_tensor_lamb = _unsupported("multi_tensor_lamb")
multi_tensor_lamb_stage1_cuda = _unsupported("multi_tensor_lamb_stage1_cuda")
multi_tensor_lamb_stage2_cuda = _unsupported("multi_tensor_lamb_stage2_cuda")
