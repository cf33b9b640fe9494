"""Hand each row of a call to the kernels that can run it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import repeat

import torch
from torch import Tensor

from shim.kernels import backend, plain
from shim.kernels.lists import gather
from shim.torch_private.autocast import untraced

Column = Sequence[Tensor | None] | None


def _on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.device == device else tensor.to(device)


@cache
def _place(device: torch.device) -> tuple[int, Callable[[int], Tensor]]:
    """The extension's number for a device, and a way for it to get memory there."""
    return -1 if device.type == "cpu" else device.index, partial(torch.empty, dtype=torch.float32, device=device)


def is_batched(device: torch.device) -> bool:
    """Whether a step on these kernels is at least as quick there as that of torch's own optimizers."""
    return backend.is_native(device) or device.type in plain.multi_tensor.DEVICE_TYPES


@untraced
def apply(
    name: str,
    columns: Sequence[Column],
    settings: Sequence[float] | Tensor = (),
    skip: Tensor | None = None,
    flag: Tensor | None = None,
    factor: Tensor | None = None,
    per_row: Tensor | None = None,
    sums: bool = False,
) -> Tensor | None:
    """Run an element-wise rule over the rows. With `sums`, return what it adds up, row after row."""
    leads: Sequence[Tensor] = columns[0]  # type: ignore[assignment]
    size = len(leads)
    lengths = [len(column) for column in columns if column is not None]
    if lengths.count(size) != len(lengths):
        raise ValueError(f"{name}: the tensor lists must have one length, but have {lengths}.")
    if not size:
        return torch.zeros(0, dtype=torch.float32, device=None if flag is None else flag.device) if sums else None

    device = leads[0].device
    if isinstance(settings, Tensor):
        settings = settings.to(device)
    skip, near_flag, factor, per_row = map(_on, repeat(device), (skip, flag, factor, per_row))
    native = backend.is_native(device)
    if native:
        index, allocate = _place(device)
        left, totals = backend.extension.apply(
            name, index, columns, settings, skip, near_flag, factor, per_row, allocate if sums else None
        )
        if not left and near_flag is flag:
            return totals
    elif near_flag is flag and len(set(gather(leads, "device"))) == 1:
        return plain.apply(plain.Call(name, columns, settings, skip, flag, factor, per_row, sums))
    else:
        left = range(size)
        totals = torch.zeros(size * plain.RULES[name].sums, dtype=torch.float32, device=device) if sums else None

    by_device = defaultdict(list)
    for row in left:
        by_device[leads[row].device].append(row)
    for place, rows in by_device.items():
        if native and place == device and device.type == "cuda":
            backend.say_slow("some tensors are sparse, float64, or laid out unlike their partners")
        some = [None if column is None else [column[row] for row in rows] for column in columns]
        values = None if per_row is None else torch.cat([per_row.view(size, -1)[row] for row in rows])
        call = plain.Call(name, some, settings, skip, near_flag, factor, values, sums)
        found = plain.apply(call) if place == device else apply(*call)
        if totals is not None and found is not None:
            for row, total in zip(rows, found.view(len(rows), -1), strict=True):
                totals.view(size, -1)[row].copy_(total)
    if flag is not None and near_flag is not None and near_flag is not flag:
        flag.copy_(near_flag)
    return totals
