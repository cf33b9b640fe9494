"""From the patterns of `keep_float32` to the modules, parameters and buffers that they name."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from shim.core.policy import OptionError
from shim.torch_private import modules as private


class Part(NamedTuple):
    """A module's parameter or buffer, or with the name "" the module itself."""

    module: nn.Module
    name: str


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The module inside, if this one is DataParallel, DDP or the result of `torch.compile`."""
    is_parallel = isinstance(module, DataParallel | DistributedDataParallel)
    return module.module if is_parallel else private.compiled_part(module)  # type: ignore[return-value]


def _named_parts(module: nn.Module, paths: tuple[str, ...] = ("",)) -> Iterator[tuple[str, Part]]:
    """Each part under every name that it has, with and without the "module." of a wrapper."""
    yield from ((path.removesuffix("."), Part(module, "")) for path in paths)
    for name, _ in private.parameters(module) + private.buffers(module):
        yield from ((path + name, Part(module, name)) for path in paths)
    for name, child in private.children(module):
        longer = tuple(f"{path}{name}." for path in paths)
        yield from _named_parts(child, paths + longer if child is wrapped_by(module) else longer)


def matches(models: Sequence[nn.Module], pattern: str) -> list[Part]:
    parts = (item for model in models for item in _named_parts(model))
    return [part for name, part in parts if name == pattern or fnmatchcase(name, pattern)]


def no_match(models: Sequence[nn.Module], pattern: str, source: str) -> OptionError:
    """The error for a pattern that names nothing. `source` is the function or flag that got it."""
    names = list(dict.fromkeys(name for model in models for name, _ in _named_parts(model) if name))
    stacks = list(dict.fromkeys(re.sub(r"(?<=\.)\d+(?=\.)", "*", name) for name in names))
    word = pattern.strip("*. ").lower()
    near = [name for name in stacks if name.lower().endswith(word)][:3]
    near += difflib.get_close_matches(pattern, names, n=3, cutoff=0.5)
    endings = difflib.get_close_matches(word, {name.rpartition(".")[2] for name in stacks}, n=1)
    near += [name for name in stacks if name.rpartition(".")[2] in endings][:2]
    listed = ", ".join(map(repr, list(dict.fromkeys(near or stacks))[:6])) or "none"
    return OptionError(
        f"{source}: {pattern!r} matches no module, parameter or buffer of "
        f"{' or '.join(type(model).__name__ for model in models)}. {'Near names' if near else 'Some names'}: {listed}. "
        "A pattern covers a whole name, as named_modules() or state_dict() gives it, and * stands for any text."
    )
