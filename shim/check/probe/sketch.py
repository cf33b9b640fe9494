"""A tensor of any size as 251 numbers: its elements, with random signs, summed into buckets (a count sketch).

This is linear, and keeps norms and inner products to within a few percent. So the difference of two sketches measures
the difference of two tensors, however small or sparse it is, and no run has to store a model.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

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


def _sketch_rows(rows: Tensor) -> Tensor:
    """In float64, so that a small update survives the subtraction of two sketches of large weights."""
    total = rows.new_zeros((len(rows), WIDTH), dtype=torch.float64)
    if rows.shape[1] <= WIDTH:
        total[:, : rows.shape[1]] = rows
        return total
    for chunk in rows.split(_CHUNK, 1):
        length = chunk.shape[1]
        signed = torch.nn.functional.pad(chunk * _signs(rows.device)[:length], (0, -length % WIDTH))
        total += signed.view(len(rows), -1, WIDTH).sum(1, dtype=torch.float64)
    return total


def _extent_rows(rows: Tensor) -> Tensor:
    rows = rows.float()
    if not rows.shape[1]:
        return rows.new_zeros((len(rows), 3))
    nonzero = rows.count_nonzero(1) if len(rows) > 1 else rows.count_nonzero()[None]  # which copies nothing
    zeros = 1 - nonzero / rows.shape[1]
    return torch.stack([rows.abs().amax(1), torch.linalg.vector_norm(rows, dim=1), zeros], 1)


def _table(measure: Callable[[Tensor], Tensor], width: int, tensors: Iterable[Tensor | None], stack: bool) -> Tensor:
    """A row for each tensor, on the host, with zeros for None. Waits once for each device.

    Launching operations costs more than running them, so small tensors that are alike are measured as one stack.
    """
    parts = [None if tensor is None else local_part(tensor) for tensor in tensors]
    alike: dict[tuple[torch.device, torch.dtype, int], dict[int, Tensor]] = defaultdict(dict)
    for place, part in enumerate(parts):
        if part is not None:
            alike[part.device, part.dtype, part.numel()][place] = part
    places: dict[torch.device, list[int]] = defaultdict(list)
    measured = defaultdict(list)
    for (device, _, size), group in alike.items():
        places[device] += group
        members, count = list(group.values()), max(1, _CHUNK // max(1, size)) if stack else 1
        for first in range(0, len(members), count):
            flat = list(map(elements, members[first : first + count]))
            measured[device].append(measure(torch.stack(flat) if len(flat) > 1 else flat[0][None]))
    table = torch.zeros(len(parts), width, dtype=torch.float64, device="cpu")
    for device, rows in measured.items():
        table[places[device]] = torch.cat(rows).to("cpu", torch.float64)
    return table


def sketch(tensor: Tensor) -> Tensor:
    return _sketch_rows(elements(tensor)[None])[0]


def sketches(tensors: Iterable[Tensor | None], stack: bool = True) -> Tensor:
    """In a stack, the last bit of a sketch may depend on which other tensors are in the list."""
    return _table(_sketch_rows, WIDTH, tensors, stack)


def extents(tensors: Iterable[Tensor | None]) -> Tensor:
    """Of each, the largest magnitude, the norm and the share of zeros."""
    return _table(_extent_rows, 3, tensors, stack=True)
