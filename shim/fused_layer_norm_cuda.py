"""`fused_layer_norm_cuda`: the two halves of Apex's norms, for scripts that wrap them in an autograd function.

A backward runs the forward again and lets autograd differentiate it. `shim.normalization` needs no second forward.
With `memory_efficient`, a backward gets the forward's output where it would get the input.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shim.normalization.fused_layer_norm import FusedLayerNormAffineFunction, FusedRMSNormAffineFunction

Shape = Sequence[int]
_layer_norm: Callable[..., Tensor] = FusedLayerNormAffineFunction.apply
_rms_norm: Callable[..., Tensor] = FusedRMSNormAffineFunction.apply


def _rows(input: Tensor, shape: Shape) -> Tensor:
    """One row for each set of values that is normalized together, in float32 or wider."""
    return input.reshape(-1, torch.Size(shape).numel()).to(torch.promote_types(input.dtype, torch.float32))


@torch.no_grad()
def forward_affine(
    input: Tensor, shape: Shape, gamma: Tensor | None, beta: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The layer norm, and each row's mean and inverse standard deviation."""
    variance, mean = torch.var_mean(_rows(input, shape), 1, correction=0)
    return _layer_norm(input, gamma, beta, shape, eps), mean, (variance + eps).rsqrt()


def forward(input: Tensor, shape: Shape, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    return forward_affine(input, shape, None, None, eps)


@torch.no_grad()
def rms_forward_affine(input: Tensor, shape: Shape, gamma: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """The RMS norm, and each row's inverse root mean square."""
    return _rms_norm(input, gamma, shape, eps), (_rows(input, shape).square().mean(1) + eps).rsqrt()


def rms_forward(input: Tensor, shape: Shape, eps: float) -> tuple[Tensor, Tensor]:
    return rms_forward_affine(input, shape, None, eps)


forward_affine_mixed_dtypes = forward_affine
rms_forward_affine_mixed_dtypes = rms_forward_affine


def _input_of(output: Tensor, invvar: Tensor, shape: Shape, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    """An input with this output. It lacks the true one's mean, which no gradient depends on."""
    normalized = output.to(invvar.dtype) - (0 if beta is None else beta)
    if gamma is not None:
        normalized = normalized / gamma.masked_fill(gamma == 0, 1)
    return (_rows(normalized, shape) / invvar[:, None]).view_as(output).to(output.dtype)


@torch.enable_grad()
def _gradients(
    norm: Callable[..., Tensor], grad: Tensor, tensors: Sequence[Tensor | None], shape: Shape, eps: float
) -> tuple[Tensor, ...]:
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(norm(*leaves, shape, eps), [leaf for leaf in leaves if leaf is not None], grad)


def backward_affine(
    grad: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input: Tensor,
    shape: Shape,
    gamma: Tensor | None,
    beta: Tensor | None,
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of the input, gamma and beta."""
    input = _input_of(input, invvar, shape, gamma, beta) if memory_efficient else input
    return _gradients(_layer_norm, grad, (input, gamma, beta), shape, eps)


def backward(
    grad: Tensor,
    mean: Tensor | None,
    invvar: Tensor,
    input: Tensor,
    shape: Shape,
    eps: float,
    memory_efficient: bool = False,
) -> Tensor:
    return backward_affine(grad, mean, invvar, input, shape, None, None, eps, memory_efficient)[0]


def rms_backward_affine(
    grad: Tensor,
    invvar: Tensor,
    input: Tensor,
    shape: Shape,
    gamma: Tensor | None,
    eps: float,
    memory_efficient: bool = False,
) -> tuple[Tensor, ...]:
    """The gradients of the input and gamma."""
    input = _input_of(input, invvar, shape, gamma, None) if memory_efficient else input
    return _gradients(_rms_norm, grad, (input, gamma), shape, eps)


def rms_backward(
    grad: Tensor, invvar: Tensor, input: Tensor, shape: Shape, eps: float, memory_efficient: bool = False
) -> Tensor:
    return rms_backward_affine(grad, invvar, input, shape, None, eps, memory_efficient)[0]
