"""A tensor of any size as 251 numbers: its elements, with random signs, summed into buckets (a count sketch).

This is linear, and keeps norms and inner products to within a few percent. So the difference of two sketches measures
the difference of two tensors, however small or sparse it is, and no run has to store a model.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

WIDTH = 251  # a prime, so that no bucket gets just one column of a matrix
_CHUNK = WIDTH * 4096


@functools.cache
def _signs(device: torch.device) -> Tensor:
    bits = torch.randint(2, (_CHUNK,), generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.int8)
    return (2 * bits - 1).to(device)


def local_part(tensor: Tensor) -> Tensor:
    """Of a sharded tensor, this process's share."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def elements(tensor: Tensor) -> Tensor:
    """As flat real numbers."""
    tensor = local_part(tensor.detach())
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(-1)


def sketch(tensor: Tensor) -> Tensor:
    """In float64, so that a small update survives the subtraction of two sketches of large weights."""
    flat = elements(tensor)
    total = flat.new_zeros(WIDTH, dtype=torch.float64)
    if len(flat) <= WIDTH:
        total[: len(flat)] = flat
        return total
    for chunk in flat.split(_CHUNK):
        signed = torch.nn.functional.pad(chunk * _signs(flat.device)[: len(chunk)], (0, -len(chunk) % WIDTH))
        total += signed.view(-1, WIDTH).sum(0, dtype=torch.float64)
    return total


def gather(rows: Iterable[Tensor | None], width: int) -> Tensor:
    """Rows from any devices as one matrix on the host, with zeros for None. Waits once for each device."""
    rows = list(rows)
    matrix = torch.zeros(len(rows), width, dtype=torch.float64, device="cpu")
    for device in {row.device for row in rows if row is not None}:
        found = {place: row for place, row in enumerate(rows) if row is not None and row.device == device}
        matrix[list(found)] = torch.stack(list(found.values())).to("cpu", torch.float64)
    return matrix


def sketches(tensors: Iterable[Tensor | None]) -> Tensor:
    return gather((None if tensor is None else sketch(tensor) for tensor in tensors), WIDTH)


def extent(tensor: Tensor) -> Tensor:
    """The largest magnitude, the norm and the share of zeros."""
    flat = elements(tensor).float()
    if not len(flat):
        return flat.new_zeros(3)
    return torch.stack([flat.abs().max(), torch.linalg.vector_norm(flat), 1 - flat.count_nonzero() / len(flat)])
