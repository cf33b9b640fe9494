"""Layer norm over the last dimension, under the names of Apex's second kernel for it. Any size works."""

from typing import Any

from torch import Tensor

from shim.normalization.fused_layer_norm import FusedLayerNorm, FusedLayerNormAffineFunction, fused_layer_norm_affine


class FastLayerNormFN:
    """Stands in for Apex's autograd function, as `FusedLayerNormAffineFunction` does."""

    @staticmethod
    def apply(x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
        return FusedLayerNormAffineFunction.apply(x, gamma, beta, gamma.shape, epsilon).to(x.dtype)

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float, memory_efficient: bool = False
    ) -> Tensor:
        return FastLayerNormFN.apply(x, gamma, beta, epsilon)


def _fast_layer_norm(x: Tensor, weight: Tensor, bias: Tensor, epsilon: float, memory_efficient: bool = False) -> Tensor:
    """NeMo imports this."""
    return fused_layer_norm_affine(x, weight, bias, weight.shape, epsilon)


class FastLayerNorm(FusedLayerNorm):
    """`FusedLayerNorm` with a weight and a bias, over the last dimension.

    Args:
        hidden_size: the size of that dimension.
        eps: added to the variance, and kept as `epsilon`.
        memory_efficient: has no effect.
    """

    def __init__(self, hidden_size: int, eps: float = 1e-5, memory_efficient: bool = False) -> None:
        super().__init__(hidden_size, eps, memory_efficient=memory_efficient)
        self.epsilon = eps
