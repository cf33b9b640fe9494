"""Run any rule on any tensors. Rows that are alike are stacked, and a model has few different shapes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from shim.kernels.plain.call import Call
from shim.kernels.plain.rules import RULES, Row
from shim.torch_private import foreach

MAX_ELEMENTS = 1 << 24  #: of one stack, since a rule holds about ten temporaries of that size


def _check(name: str, tensors: Sequence[Any]) -> None:
    for column, tensor in enumerate(tensors):
        if tensor is None:
            continue
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise TypeError(f"{name}: list {column} holds a {tensor.dtype} tensor. Pass floating-point tensors.")
        if tensor.numel() != 1 if column == RULES[name].counter else tensor.shape != tensors[0].shape:
            raise ValueError(
                f"{name}: list {column} holds a tensor of shape {tuple(tensor.shape)} beside one of shape "
                f"{tuple(tensors[0].shape)}. Tensors at the same position must have the same shape."
            )


def _alike(name: str, rows: list[tuple[Any, ...]]) -> Iterator[list[int]]:
    """The numbers of rows that can be stacked. All are checked before the first are given."""
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[tuple([None if t is None else (t.shape, t.dtype, t.device, t.layout) for t in row])].append(number)
    for numbers in groups.values():
        _check(name, rows[numbers[0]])
    for numbers in groups.values():
        count = max(1, MAX_ELEMENTS // max(1, rows[numbers[0]][0].numel()))
        yield from (numbers[first : first + count] for first in range(0, len(numbers), count))


def _read(tensors: Sequence[Any], device: torch.device) -> Any:
    """One column as a stack, in float32 at least."""
    if tensors[0] is None:
        return None
    dense = tensors if tensors[0].layout is torch.strided else [tensor.to_dense() for tensor in tensors]
    stack = torch.stack(list(dense)) if len(dense) > 1 else dense[0].unsqueeze(0)
    return stack.to(device, torch.promote_types(stack.dtype, torch.float32))


def _write(tensors: Sequence[Tensor], stack: Tensor) -> None:
    # `.data` spares the version counter.
    targets = [tensor.data for tensor in tensors] if tensors[0].layout is torch.strided else tensors
    foreach.copy_(list(targets), stack.unbind())


def run(call: Call) -> Tensor | None:
    rule, size, device = RULES[call.name], len(call.columns[0]), call.columns[0][0].device
    rows = list(zip(*([None] * size if column is None else column for column in call.columns), strict=True))
    settings = call.settings.unbind() if isinstance(call.settings, Tensor) else list(map(float, call.settings))
    factor = 1.0 if call.factor is None else call.factor.reshape(())
    skipped = None if call.skip is None else call.skip.reshape(()) != 0
    extras = None if call.per_row is None else call.per_row.view(size, -1).unbind()
    totals: dict[int, Tensor] = {}
    for numbers in _alike(call.name, rows):
        columns = list(zip(*(rows[number] for number in numbers), strict=True))
        stacks = [_read(column, device) for column in columns]
        one_each = (len(numbers), *[1] * columns[0][0].dim())  # the shape that spreads a value over its row
        if rule.counter is not None and stacks[rule.counter] is not None:
            stacks[rule.counter] = stacks[rule.counter].reshape(one_each)
        extra = None if extras is None else torch.stack([extras[number] for number in numbers], 1).view(-1, *one_each)
        results = rule.compute(row := Row(settings, factor, extra), *stacks)
        if call.flag is not None:
            for value in row.checked:
                call.flag.masked_fill_(~value.isfinite().all(), 1)
        if call.sums:
            sums = [value.abs().square().unsqueeze(-1).flatten(1).sum(1).float() for value in row.squared]
            totals.update(zip(numbers, torch.stack(sums, 1).unbind(), strict=True))
        for column, before, result in zip(columns, stacks, results, strict=True):
            if before is not None and result is not None:
                _write(column, result if skipped is None else torch.where(skipped, before, result))
    return torch.cat([totals[number] for number in range(size)]) if call.sums else None
