"""Layer norm and RMS norm with Apex's names. PyTorch's kernels for both are fused, so these only settle dtypes.

Input and weight may differ in dtype. The arithmetic then uses the wider, and the result has the weight's.
Inside `torch.autocast` the layers and functions take and give its dtype, as Apex's did.
`memory_efficient` is accepted and has no effect.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shim.core import casts
from shim.torch_private import versions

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
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript leaves out only a branch with this very test)
        if torch.onnx.is_in_onnx_export():
            return _rms_norm_in_steps(input, shape, weight, eps)
    if weight is None:
        return versions.rms_norm(input, shape, None, eps).to(input.dtype)
    dtype = torch.promote_types(input.dtype, weight.dtype)
    return versions.rms_norm(input.to(dtype), shape, weight.to(dtype), eps).to(weight.dtype)


def _rms_norm_in_steps(input: Tensor, shape: list[int], weight: Tensor | None, eps: float) -> Tensor:
    """The ONNX exporter can't translate torch's fused kernel."""
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    normed = wide * ((wide * wide).mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return normed.to(input.dtype) if weight is None else (normed * weight).to(weight.dtype)


def _autocast_dtype(input: Tensor) -> torch.dtype | None:
    """The dtype of the script's own `torch.autocast` block. O1 leaves autocast on too, but Apex's O1 cast no norm."""
    device = input.device.type
    in_block = not input.is_meta and torch.is_autocast_enabled(device) and not casts.active()
    return torch.get_autocast_dtype(device) if in_block and input.dtype != torch.float64 else None


def _follow_autocast(
    norm: Callable[..., Tensor], input: Tensor, shape: Shape, *parameters: Tensor | None, eps: float
) -> Tensor:
    dtype = _autocast_dtype(input)
    if dtype is None:
        return norm(input, list(_shape(shape)), *parameters, eps)
    with torch.autocast(input.device.type, enabled=False):
        return norm(input.to(dtype), list(_shape(shape)), *(p if p is None else p.to(dtype) for p in parameters), eps)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    return _follow_autocast(_layer_norm, input, normalized_shape, weight, bias, eps=eps)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _follow_autocast(_layer_norm, input, normalized_shape, None, None, eps=eps)


def fused_rms_norm_affine(
    input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    return _follow_autocast(_rms_norm, input, normalized_shape, weight, eps=eps)


def fused_rms_norm(input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False) -> Tensor:
    return _follow_autocast(_rms_norm, input, normalized_shape, None, eps=eps)


mixed_dtype_fused_layer_norm_affine = fused_layer_norm_affine
mixed_dtype_fused_rms_norm_affine = fused_rms_norm_affine


class FusedLayerNormAffineFunction:
    """Stands in for Apex's autograd function. Scripts call `apply`, and Megatron-LM reads `forward`'s signature."""

    @staticmethod
    def apply(
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float = 1e-6,
        memory_efficient: bool = False,
    ) -> Tensor:
        return _layer_norm(input, list(_shape(normalized_shape)), weight, bias, eps)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor,
        normalized_shape: Shape,
        eps: float,
        memory_efficient: bool = False,
    ) -> Tensor:
        return FusedLayerNormAffineFunction.apply(input, weight, bias, normalized_shape, eps)


class FusedRMSNormAffineFunction:
    """Stands in for Apex's autograd function. Scripts call `apply`, and gpt-neox reads `forward`'s signature."""

    @staticmethod
    def apply(
        input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
    ) -> Tensor:
        return _rms_norm(input, list(_shape(normalized_shape)), weight, eps)

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, normalized_shape: Shape, eps: float, memory_efficient: bool = False
    ) -> Tensor:
        return FusedRMSNormAffineFunction.apply(input, weight, normalized_shape, eps)


FusedLayerNormAffineMixedDtypesFunction = FusedLayerNormAffineFunction
FusedRMSNormAffineMixedDtypesFunction = FusedRMSNormAffineFunction


class _Norm(nn.Module):
    """Not an `nn.LayerNorm`, as Apex's were not: trainers choose what to decay by that type.

    Args:
        normalized_shape: the sizes of the last dimensions, over which the statistics are taken.
        eps: added to the variance, or to the mean square.
        elementwise_affine: learn a weight, and for a layer norm a bias.
        memory_efficient: has no effect.
    """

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
        if not torch.jit.is_scripting():
            return _follow_autocast(_layer_norm, input, self.normalized_shape, self.weight, self.bias, eps=self.eps)
        return _layer_norm(input, list(self.normalized_shape), self.weight, self.bias, self.eps)


class FusedRMSNorm(_Norm):
    """Computes what `torch.nn.RMSNorm` does, and has the same state."""

    _initial_values = (("weight", 1.0),)

    def forward(self, input: Tensor) -> Tensor:
        if not torch.jit.is_scripting():
            return _follow_autocast(_rms_norm, input, self.normalized_shape, self.weight, eps=self.eps)
        return _rms_norm(input, list(self.normalized_shape), self.weight, self.eps)


class _TakesAnyKeyword(_Norm):
    """Megatron's callers pass options such as `sequence_parallel`, which Apex's mixed norms ignored."""

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
        **ignored: Any,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, memory_efficient)


class MixedFusedLayerNorm(_TakesAnyKeyword, FusedLayerNorm):
    """In Apex only this twin took input and weights of different dtypes."""


class MixedFusedRMSNorm(_TakesAnyKeyword, FusedRMSNorm):
    """In Apex only this twin took input and weights of different dtypes."""
