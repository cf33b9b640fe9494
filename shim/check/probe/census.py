"""Finding the script's models and tensors, under the names that it has for them, from the variables on its stack."""

from __future__ import annotations

import os
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shim.check.trace import Line
from shim.torch_private.draws import has_values

_OURS = (f"{Path(__file__).parents[2]}{os.sep}", f"{Path(torch.__file__).parent}{os.sep}", "<")
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_DEPTH, _OBJECTS, _ITEMS = 6, 50_000, 5_000  # how far to look, at how much, and into how long a container
_PLAIN = frozenset({bool, int, float, str, type(None)})
_DEAD_ENDS = (type, ModuleType, str, bytes, int, float, torch.utils.data.Dataset, torch.utils.data.DataLoader)


def is_scripts(frame: FrameType) -> bool:
    """False for shim's, torch's and Python's own frames."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package == "__main__" or not (
        package in sys.stdlib_module_names or frame.f_code.co_filename.startswith(_OURS)
    )


def _outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if is_scripts(frame):
            yield frame
        frame = frame.f_back


def frames() -> list[FrameType]:
    """The script's, innermost first."""
    return list(_outwards(sys._getframe()))


def current_line(inner: FrameType | None = None) -> Line | None:
    return next((Line(frame.f_code.co_filename, frame.f_lineno) for frame in _outwards(inner or sys._getframe())), None)


def sources() -> list[str]:
    """The loaded files that belong to no installed package."""
    files = [vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [file for file in files if file and file.endswith(".py") and not file.startswith(_OURS + _INSTALLED)]


class Found(NamedTuple):
    tensor: Tensor
    owner: str  #: its model's parameters, its model's buffers of that name, its container, or itself
    registered: bool  #: a parameter or buffer


@dataclass
class Census:
    models: dict[int, str] = field(default_factory=dict)  #: by id
    tensors: dict[str, Found] = field(default_factory=dict)
    names: dict[int, str] = field(default_factory=dict)  #: of the tensors, by id

    def lacks(self, tensor: Tensor) -> bool:
        is_float = tensor.is_floating_point() or tensor.is_complex()
        return id(tensor) not in self.names and is_float and has_values(tensor)

    def add(self, name: str, found: Found) -> None:
        if name not in self.tensors and self.lacks(found.tensor):
            self.names[id(found.tensor)], self.tensors[name] = name, found

    def add_model(self, name: str, model: nn.Module) -> None:
        while name in self.models.values():
            name += "'"
        self.models[id(model)] = name
        for path, parameter in model.named_parameters(name):
            self.add(path, Found(parameter, name, True))
        for path, buffer in model.named_buffers(name):
            self.add(path, Found(buffer, f"{name}.*{path.rpartition('.')[2]}", True))


def _members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and len(value) <= _ITEMS:
        for place, (key, item) in enumerate(list(dict.items(value))):
            yield f"{name}[{key!r}]" if isinstance(key, str) else f"{name}[{place}]", item
    elif isinstance(value, list | tuple) and len(value) <= _ITEMS:
        yield from ((f"{name}[{place}]", item) for place, item in enumerate(value))
    elif isinstance(value, torch.optim.Optimizer):  # its state is its own business
        yield f"{name}.param_groups", value.param_groups
    elif isinstance(value, MethodType):
        yield name, value.__self__
    elif isinstance(value, FunctionType):
        for variable, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            if "empty" not in repr(cell):
                yield f"{name}.{variable}", cell.cell_contents
    elif isinstance(value, nn.Module):
        yield from ((f"{name}.{key}", child) for key, child in value.named_children())
        yield from ((f"{name}.{key}", item) for key, item in vars(value).items() if key not in _MODULE_TABLES)
    elif type(value).__dictoffset__ and not type(value).__module__.startswith(("shim.", "logging")):
        yield from ((f"{name}.{key}", item) for key, item in list(vars(value).items()))


_MODULE_TABLES = frozenset(vars(nn.Module()))


def _walk() -> Iterator[tuple[str, str | None, Any]]:
    """Each tensor and module in reach, with its name and its container's. Short names and outer frames come first."""
    scopes = [scope for frame in reversed(frames()) for scope in (frame.f_locals, frame.f_globals)]
    queue: deque[tuple[str, str | None, Any, int]] = deque(
        (name, None, value, 0) for scope in scopes for name, value in list(scope.items()) if not name.startswith("__")
    )
    seen: dict[int, Any] = {}
    while queue and len(seen) < _OBJECTS:
        name, container, value, depth = queue.popleft()
        if issubclass(type(value), Tensor):
            yield name, container, value
        elif id(value) not in seen and not issubclass(type(value), _DEAD_ENDS) and value is not None:
            seen[id(value)] = value
            if isinstance(value, nn.Module):
                yield name, container, value
            if depth < _DEPTH:
                members = _members(name, value)
                queue += ((path, name, item, depth + 1) for path, item in members if type(item) not in _PLAIN)


def take(initialized: Sequence[nn.Module]) -> Census:
    """A tensor with several names goes by its model's, else by its container's, and last by a loop variable's."""
    found, census = list(_walk()), Census()
    modules = {id(value): (name, value) for name, _, value in found if isinstance(value, nn.Module)}
    for model in initialized:
        census.add_model(modules.get(id(model), (type(model).__name__,))[0], model)
    parts = {id(child) for _, module in modules.values() for child in module.children()}
    for key, (name, module) in modules.items():
        if key not in parts and any(map(census.lacks, (*module.parameters(), *module.buffers()))):
            census.add_model(name, module)
    in_models = tuple(f"{name}." for name in census.models.values())
    found.sort(key=lambda entry: (not entry[0].startswith(in_models), ".param_groups" in entry[0], entry[1] is None))
    for name, container, value in found:
        if isinstance(value, Tensor) and value.is_leaf:
            census.add(name, Found(value, name if container is None or value.requires_grad else container, False))
    return census
