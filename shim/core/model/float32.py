"""The parts of a model that stay float32: which were asked for, and what follows for their neighbours.

A request is a note on the module, so it follows copies and outlasts `restore`. `prepare` acts on it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from shim.core.model.patterns import Part
from shim.core.policy import HALVES, OptionError
from shim.torch_private import modules as private

_REQUESTS = "_shim_float32"  # the names of a module's kept tensors; "" is the whole module


def _requests(module: nn.Module) -> tuple[str, ...]:
    return vars(module).get(_REQUESTS, ())


def is_requested(part: Part) -> bool:
    return part.name in _requests(part.module)


def request(parts: Iterable[Part]) -> None:
    for module, name in parts:
        vars(module)[_REQUESTS] = tuple(sorted({*_requests(module), name}))


def _has_one_dtype(module: nn.Module) -> bool:
    """Whether its tensors and inputs must agree, in code that no rule for mixed operands reaches."""
    closed = isinstance(module, nn.RNNBase | nn.RNNCellBase | torch.jit.ScriptModule)
    return closed or private.has_running_statistics(module)


def _is_callable(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward


def _outermost_callables(module: nn.Module) -> Iterator[nn.Module]:
    if _is_callable(module):
        yield module
    else:  # such as a ModuleList
        for child in module.children():
            yield from _outermost_callables(child)


@dataclass
class Plan:
    """What the requests in one model come to."""

    tensors: set[int]  #: the ids of the parameters and buffers that stay float32
    modules: list[nn.Module]  #: these compute in float32
    parameters: tuple[str, ...]  #: the names of the kept parameters
    buffers: tuple[str, ...]  #: and of the kept buffers of modules that don't compute in float32

    def __bool__(self) -> bool:
        return bool(self.tensors or self.modules)


def plan(model: nn.Module) -> Plan:
    asked = [module for module in model.modules() if _requests(module)]
    if not asked:
        return Plan(set(), [], (), ())
    whole = [module for module in asked if "" in _requests(module)]
    inside = {id(inner): inner for module in whole for inner in module.modules()}
    tensors = {id(tensor) for module in inside.values() for _, tensor in private.floats(module)}
    tensors |= {id(tensor) for module in asked for name, tensor in private.floats(module) if name in _requests(module)}
    modules = [callable_ for module in whole for callable_ in _outermost_callables(module)]
    buffers = []
    for path, module in model.named_modules():
        own = private.floats(module)
        names = [name for name, tensor in own if id(tensor) in tensors]  # a tied weight counts wherever it is
        if names and _has_one_dtype(module):
            tensors.update(id(tensor) for _, tensor in own)
        if names and _is_callable(module) and (id(module) in inside or not private.children(module)):
            modules.append(module)
        else:
            buffers += [f"{path}.{name}".lstrip(".") for name, _ in private.buffers(module) if name in names]
    parameters = [name for name, weight in model.named_parameters() if id(weight) in tensors]
    return Plan(tensors, list({id(module): module for module in modules}.values()), tuple(parameters), tuple(buffers))


def check(model: nn.Module) -> None:
    for path, module in model.named_modules():
        is_split = isinstance(module, torch.jit.ScriptModule) and "" not in _requests(module)
        if is_split and any(map(_requests, module.modules())) and not _is_inside_kept(model, path):
            raise OptionError(
                f"amp.keep_float32 named a part of {repr(path) if path else 'the model'}, which is TorchScript, where "
                "no casts can be added. Name all of it, or leave it unscripted."
            )


def _is_inside_kept(model: nn.Module, path: str) -> bool:
    steps = path.split(".")
    return any("" in _requests(model.get_submodule(".".join(steps[:length]))) for length in range(len(steps)))


def borders(model: nn.Module, kept: Plan) -> Iterator[tuple[nn.Module, torch.dtype]]:
    """The modules of a cast model that must cast their own inputs, and to what."""
    yield from ((module, torch.float32) for module in kept.modules)
    for module in filter(_has_one_dtype, model.modules()) if kept else ():
        tensors = (*module.parameters(), *module.buffers())
        if half := next((tensor.dtype for tensor in tensors if tensor.dtype in HALVES), None):
            yield module, half
