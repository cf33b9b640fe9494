"""What a captured step has read from the modules that it calls, and whether the script has replaced any of it."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shim.torch_private import graphs as private


class Entry(NamedTuple):
    table: dict[str, Any]
    name: str
    value: Any
    owner: str


class ModuleState:
    """The parameters, buffers, and tensor or number attributes of those modules, `training` among them."""

    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._addresses: list[int] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """The block that is captured."""
        thread, seen = threading.get_ident(), {}

        def note(module: nn.Module, _: Any) -> None:
            if id(module) not in seen and threading.get_ident() == thread:
                parts = {id(part): part for part in module.modules() if id(part) not in seen}
                seen.update(parts)
                self._entries += [entry for part in parts.values() for entry in _entries_of(part)]

        with nn.modules.module.register_module_forward_pre_hook(note):
            yield
        self._entries = list(filter(_carry_over, self._entries))
        self._tensors = [entry.value for entry in self._entries if isinstance(entry.value, Tensor)]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._kept = [tensor.data for tensor in self._tensors]  # so that no address is used again

    def change(self) -> str:
        """The name of something that has been replaced, or "" if nothing has."""
        if list(map(Tensor.data_ptr, self._tensors)) != self._addresses:
            return "the memory of a weight or buffer"
        for table, name, value, owner in self._entries:
            if table.get(name) is not value and not _are_equal_numbers(table.get(name), value):
                return f"{owner}.{name}"
        return ""


def _entries_of(module: nn.Module) -> Iterator[Entry]:
    for table in private.state_tables(module):
        for name, value in table.items():
            if isinstance(value, int | float) or (isinstance(value, Tensor) and value.layout == torch.strided):
                yield Entry(table, name, value, type(module).__name__)


def _are_equal_numbers(one: Any, other: Any) -> bool:
    return isinstance(one, int | float) and isinstance(other, int | float) and one == other


def _carry_over(entry: Entry) -> bool:
    """Whether the entry can be watched. If the step itself replaced a tensor, each replay writes into the old one."""
    old, new = entry.value, entry.table.get(entry.name)
    if new is old or _are_equal_numbers(new, old):
        return True
    if not (isinstance(old, Tensor) and isinstance(new, Tensor) and old.is_cuda) or new.requires_grad:
        return False
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device) or 0 in old.stride():
        return False
    old.data.copy_(new)
    entry.table[entry.name] = old
    return True
