"""`apex.contrib.group_norm`, on torch's group norm."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["GroupNorm"]

_ACTIVATIONS = (None, "", "silu", "swish")


class GroupNorm(nn.GroupNorm):
    """`torch.nn.GroupNorm` with an optional activation. The result has the input's dtype, whatever the weight's is.

    Args:
        num_groups: how many groups the channels are split into.
        num_channels: the size of the input's second dimension.
        eps: added to the variance.
        affine: learn a weight and a bias for each channel.
        device: where the parameters are made.
        dtype: the parameters' dtype.
        act: "silu", or its other name "swish", to apply that to the result.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        act: str | None = None,
    ) -> None:
        super().__init__(num_groups, num_channels, eps, affine, device, dtype)
        self.act = act and act.lower()
        if self.act not in _ACTIVATIONS:
            raise ValueError(f"GroupNorm: act={act!r} is not valid. The choices are {_ACTIVATIONS}.")

    def forward(self, input: Tensor) -> Tensor:
        dtype = torch.promote_types(input.dtype, self.weight.dtype) if self.affine else input.dtype
        weight, bias = (None if tensor is None else tensor.to(dtype) for tensor in (self.weight, self.bias))
        output = F.group_norm(input.to(dtype), self.num_groups, weight, bias, self.eps)
        return (F.silu(output) if self.act else output).to(input.dtype)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", act={self.act}" if self.act else "")
