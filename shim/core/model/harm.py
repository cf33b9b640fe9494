"""Warnings for what casting a model does beyond rounding. They come first, and change nothing."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shim.core import events

#: A tensor's name, its value, and the dtype that it is about to get.
Cast = tuple[str, Tensor, torch.dtype]

_WIDE = (torch.bfloat16, torch.float32, torch.float64)  # in range
_NAMES_SHOWN = 4
# Reading values waits for the GPU, and some scripts build or load a model for every batch.
_MOST_WAITS = 8
_waits: Counter[int] = Counter()  # by the names and shapes of what was read


def _has_memory(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor):
        return False
    is_plain = type(tensor) in (Tensor, nn.Parameter) or type(tensor.data) is Tensor
    return is_plain and not tensor.is_meta and tensor.layout is torch.strided and tensor.numel() > 0


def _may_overflow(value: Tensor, dtype: torch.dtype) -> bool:
    least, most = torch.aminmax(value.detach())
    return not -torch.finfo(dtype).max <= least.item() <= most.item() <= torch.finfo(dtype).max


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def warn_of_infinities(casts: Sequence[Cast], caller: str) -> None:
    casts = [cast for cast in casts if _has_memory(cast[1]) and cast[1].dtype in _WIDE]
    if not all(value.is_cpu for _, value, _ in casts):
        key = hash((caller, *((name, value.shape) for name, value, _ in casts)))
        _waits[key] += 1
        casts = casts if _waits[key] <= _MOST_WAITS else []
    casts = [cast for cast in casts if _may_overflow(*cast[1:])]
    spoilt = {name: dtype for name, value, dtype in casts if (value.to(dtype).isinf() & value.isfinite()).any()}
    if spoilt:
        dtype = next(iter(spoilt.values()))
        events.warn_at_caller(
            f"{caller} makes values of {_listed([*spoilt])} infinite, since {dtype} ends at "
            f"{torch.finfo(dtype).max:.5g}. Unless they are a mask, call amp.keep_float32(model, "
            f"{', '.join(map(repr, [*spoilt][:_NAMES_SHOWN]))}) before amp.initialize, or use O1 or O4."
        )


class _Span(NamedTuple):
    start: int
    end: int
    name: str
    tensor: Tensor


def _span(name: str, tensor: Tensor) -> _Span:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return _Span(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size(), name, tensor)


def _overlap(first: Tensor, second: Tensor) -> bool:
    """For tensors whose spans meet. The columns of one matrix do, and share nothing."""
    if first.dtype != second.dtype or (first.is_contiguous() and second.is_contiguous()):
        return True
    used = torch.zeros(first.untyped_storage().nbytes() // first.element_size(), dtype=torch.bool, device="cpu")
    used.as_strided(first.shape, first.stride(), first.storage_offset()).fill_(True)
    return bool(used.as_strided(second.shape, second.stride(), second.storage_offset()).any())


def warn_of_broken_ties(casts: Sequence[Cast], others: Sequence[tuple[str, Tensor]]) -> None:
    """Each tensor is cast into memory of its own. `others` may share the old memory, and be among `casts`."""
    moving = {id(tensor) for _, tensor, _ in casts}
    by_storage: dict[tuple[torch.device, int], dict[int, tuple[str, Tensor]]] = defaultdict(dict)
    for name, tensor in (*(cast[:2] for cast in casts), *others):
        if _has_memory(tensor):
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].setdefault(id(tensor), (name, tensor))
    pairs = []
    for sharers in (sharers for sharers in by_storage.values() if len(sharers) > 1):
        earlier: list[_Span] = []
        for span in sorted((_span(*item) for item in sharers.values()), key=lambda span: span.start):
            earlier = [other for other in earlier if other.end > span.start]
            for other in earlier:
                both = (other.tensor, span.tensor)
                is_trained = any(isinstance(tensor, nn.Parameter) or tensor.requires_grad for tensor in both)
                if is_trained and not moving.isdisjoint(map(id, both)) and _overlap(*both):
                    pairs.append(f"{span.name} from {other.name}")
                    break
            earlier.append(span)
    if pairs:
        events.warn_at_caller(
            f"amp.initialize unties {_listed(pairs)}: they share memory, and the cast gives each its own. Tie weights "
            "by using one Parameter in both places (b.weight = a.weight), name both in amp.keep_float32 before "
            "amp.initialize, or use O1 or O4."
        )
