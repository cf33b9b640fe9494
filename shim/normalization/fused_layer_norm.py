"""Layer norm and RMS norm with Apex's names. PyTorch's kernels for both are fused, so these only settle dtypes.

Input and weight may differ in dtype. The arithmetic then uses the wider, and the result has the weight's.
`memory_efficient` is accepted and has no effect.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Shape = int | Sequence[int]


def _shape(normalized_shape: Shape) -> torch.Size:
    return torch.Size(normalized_shape if isinstance(normalized_shape, Sequence) else [normalized_shape])


def _layer_norm(input: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """This and `_rms_norm` keep to what TorchScript compiles."""
    if weight is None:
        return F.layer_norm(input, shape, None, bias, eps).to(input.dtype)
    dtype = torch.promote_types(input.dtype, weight.dtype)
    bias = None if bias is None else bias.to(dtype)
    return F.layer_norm(input.to(dtype), shape, weight.to(dtype), bias, eps).to(weight.dtype)


def _rms_norm(input: Tensor, shape: list[int], weight: Tensor | None, eps: float) -> Tensor:
    if weight is None:
        return F.rms_norm(input, shape, None, eps).to(input.dtype)
    dtype = torch.promote_types(input.dtype, weight.dtype)
    return F.rms_norm(input.to(dtype), shape, weight.to(dtype), eps).to(weight.dtype)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _layer_norm(input, list(_shape(normalized_shape)), weight, bias, eps)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _layer_norm(input, list(_shape(normalized_shape)), None, None, eps)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _rms_norm(input, list(_shape(normalized_shape)), weight, eps)


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return _rms_norm(input, list(_shape(normalized_shape)), None, eps)


mixed_dtype_fused_layer_norm_affine = fused_layer_norm_affine
mixed_dtype_fused_rms_norm_affine = fused_rms_norm_affine


class FusedLayerNormAffineFunction:
    """Stands in for Apex's autograd function, of which scripts only call `apply`."""

    apply = staticmethod(fused_layer_norm_affine)


class _Norm(nn.Module):
    """Not an `nn.LayerNorm`, as Apex's were not: trainers choose what to decay by that type."""

    if TYPE_CHECKING:  # TorchScript would read these
        weight: nn.Parameter | None
        bias: nn.Parameter | None
        _initial_values: tuple[tuple[str, float], ...]

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        self.normalized_shape = _shape(normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name, _ in self._initial_values:
            parameter = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            for name, value in self._initial_values:
                nn.init.constant_(getattr(self, name), value)

    def extra_repr(self) -> str:
        return f"{tuple(self.normalized_shape)}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    """Computes what `torch.nn.LayerNorm` does, and has the same state."""

    _initial_values = (("weight", 1.0), ("bias", 0.0))

    def forward(self, input: Tensor) -> Tensor:
        return _layer_norm(input, list(self.normalized_shape), self.weight, self.bias, self.eps)


class FusedRMSNorm(_Norm):
    """Computes what `torch.nn.RMSNorm` does, and has the same state."""

    _initial_values = (("weight", 1.0),)

    def forward(self, input: Tensor) -> Tensor:
        return _rms_norm(input, list(self.normalized_shape), self.weight, self.eps)


class MixedFusedLayerNorm(FusedLayerNorm):
    """In Apex only this twin took input and weights of different dtypes."""


class MixedFusedRMSNorm(FusedRMSNorm):
    """In Apex only this twin took input and weights of different dtypes."""
