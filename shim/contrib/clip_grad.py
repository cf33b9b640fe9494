"""`apex.contrib.clip_grad`."""

from collections.abc import Iterable

import torch
from torch import Tensor

from shim import kernels
from shim.core import tensor_lists
from shim.core.policy import HALVES


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor], max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = False
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, but the 2-norm of half gradients is taken in float32, where it fits.

    Args:
        parameters: those whose gradients are clipped together, in place.
        max_norm: the largest norm that is left as it is.
        norm_type: the order of the norm.
        error_if_nonfinite: raise RuntimeError if the norm is infinite or NaN.

    Returns:
        The norm before clipping.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    grads = tensor_lists.present_grads(parameters)
    if float(norm_type) != 2 or tensor_lists.dtypes(grads).isdisjoint(HALVES):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite)
    norm, factor = kernels.clip_factor([kernels.squared_norms(grads)], float(max_norm))
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError("The gradients' norm is non-finite. To clip all the same, pass error_if_nonfinite=False.")
    kernels.multiply(grads, factor)
    return norm
