"""`amp_C`: Apex's multi-tensor operations, on our kernels.

Each takes `(chunk_size, flag, tensor_lists, ...)`, as `multi_tensor_applier` passes them. `chunk_size` has no
effect. `flag` is an int32 tensor of one element, which is set on a non-finite input and never cleared.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from shim import kernels
from shim.core.update.live_settings import settings as on_device
from shim.core.update.state import as_scalar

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
    return _norms(flag, tensor_lists, None, per_tensor)


def multi_tensor_unscale_l2norm(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, inv_scale: Tensor, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """`multi_tensor_l2norm` of the tensors times `inv_scale`. The tensors stay as they are."""
    return _norms(flag, tensor_lists, as_scalar(inv_scale, inv_scale.device), per_tensor)


def _norms(
    flag: Tensor, tensor_lists: TensorLists, factor: Tensor | None, per_tensor: bool | None
) -> tuple[Tensor, Tensor]:
    (tensors,) = _checked(flag, tensor_lists, "x")
    squares = kernels.squared_norms(tensors, factor=factor)
    total = squares.sum(0, keepdim=True) if tensors else flag.new_zeros(1, dtype=torch.float32)
    kernels.axpby([total], None, [total], 1.0, 0.0, flag)  # sets the flag, also if only the squares overflowed
    return total.sqrt(), squares.sqrt() if per_tensor else total.new_empty(0)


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


def multi_tensor_adam_capturable(chunk_size: int, flag: Tensor, tensor_lists: TensorLists, *options: Any) -> None:
    """`multi_tensor_adam` with tensors for `lr` and `step`, and a last option `inv_scale` for the gradients.

    No weight or moment changes if the flag is set.
    """
    grads, weights, means, variances = _checked(flag, tensor_lists, "gradient", "weight", "exp_avg", "exp_avg_sq")
    _adam_on_device(flag, grads, weights, means, variances, None, *options)


def multi_tensor_adam_capturable_master(
    chunk_size: int, flag: Tensor, tensor_lists: TensorLists, *options: Any
) -> None:
    """`multi_tensor_adam_capturable` with a fifth list of float32 masters, from which the weights are rounded."""
    names = "gradient", "weight", "exp_avg", "exp_avg_sq", "master"
    grads, weights, means, variances, masters = _checked(flag, tensor_lists, *names)
    _adam_on_device(flag, grads, masters, means, variances, weights, *options)


def _adam_on_device(
    skip: Tensor,
    grads: list[Tensor],
    weights: list[Tensor],
    means: list[Tensor],
    variances: list[Tensor],
    copies: list[Tensor] | None,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int | Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: Tensor,
) -> None:
    values = kernels.AdamSettings(lr, 1 - beta1, 1 - beta2, epsilon, weight_decay, bool(mode), bool(bias_correction))  # type: ignore[arg-type]
    settings, factor = on_device(lambda: values, skip.device), as_scalar(inv_scale, skip.device)
    steps = [as_scalar(step, skip.device)] * len(grads)
    kernels.adam(grads, weights, means, variances, copies, steps, settings, skip, factor)
    kernels.multiply(grads, factor)


def multi_tensor_lamb(
    chunk_size: int,
    flag: Tensor,
    tensor_lists: TensorLists,
    lr: float,
    beta1: float,
    beta2: float,
    epsilon: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = False,
) -> None:
    """FusedLAMB's step number `step` on the lists [gradient, weight, exp_avg, exp_avg_sq]. `mode` is `adam_w_mode`."""
    grads, weights, means, variances = _checked(flag, tensor_lists, "gradient", "weight", "exp_avg", "exp_avg_sq")
    switches = bool(mode), bool(bias_correction), bool(grad_averaging)
    settings = kernels.AdamSettings(float(lr), 1 - beta1, 1 - beta2, epsilon, weight_decay, *switches)
    clip = (as_scalar(global_grad_norm, flag.device) / max_grad_norm).clamp(min=1).reciprocal()
    steps, trust = [as_scalar(step, flag.device)] * len(grads), bool(use_nvlamb or weight_decay)
    kernels.lamb(grads, weights, means, variances, None, steps, settings, trust, factor=clip)


@torch.no_grad()
def update_scale_hysteresis(
    current_scale: Tensor,
    growth_tracker: Tensor,
    hysteresis_tracker: Tensor,
    found_inf: Tensor,
    growth_factor: float,
    backoff_factor: float,
    growth_interval: int,
    hysteresis: int,
) -> Tensor:
    """Move a GradScaler's scale and trackers in place, backing off only from the `hysteresis`-th overflow in a row.

    Returns `current_scale`. It never waits for the device.
    """
    overflow = found_inf.reshape(()) > 0
    hysteresis_tracker.sub_(1).masked_fill_(~overflow, hysteresis)
    growth_tracker.add_(1).masked_fill_(overflow, 0)
    grows, backs_off = growth_tracker.reshape(()) == growth_interval, overflow & (hysteresis_tracker.reshape(()) <= 0)
    growth_tracker.masked_fill_(grows, 0)
    grown = current_scale * growth_factor
    kept = torch.where(grows & grown.isfinite(), grown, current_scale)
    shrunk = current_scale * backoff_factor
    shrunk.masked_fill_(shrunk < torch.finfo(torch.float32).smallest_normal, 0)  # Apex's kernel had no subnormals
    return current_scale.copy_(torch.where(backs_off, shrunk, kept))


def _unsupported(name: str) -> Callable[..., NoReturn]:
    """Some scripts bind these at import and never call them."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"amp_C.{name} is not supported. Use shim.optimizers.FusedLAMB for the whole step.")

    return refuse


multi_tensor_lamb_stage1_cuda = _unsupported("multi_tensor_lamb_stage1_cuda")
multi_tensor_lamb_stage2_cuda = _unsupported("multi_tensor_lamb_stage2_cuda")
