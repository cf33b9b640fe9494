"""`apex_C`: many tensors to one buffer, and back."""

from collections.abc import Sequence

import torch
from torch import Tensor


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The elements of all `tensors` in one dimension. A single contiguous tensor is viewed, not copied."""
    pieces = [tensor.contiguous().view(-1) for tensor in tensors]
    return pieces[0] if len(pieces) == 1 else torch.cat(pieces)


def unflatten(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` with the shapes of `tensors`. Padding at the end of `flat` is left out."""
    sizes = [tensor.numel() for tensor in tensors]
    if flat.dim() != 1 or len(flat) < sum(sizes):
        raise ValueError(f"unflatten needs a vector of at least {sum(sizes)} elements, not shape {tuple(flat.shape)}.")
    pieces = flat[: sum(sizes)].split(sizes)
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
