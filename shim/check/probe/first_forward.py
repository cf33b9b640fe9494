"""The first forward pass: the last moment to set a run up, and the only one at which all runs have equal weights.

The hooks are torch's global ones, since a module's own would be copied and pickled with it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from shim import disable_casts
from shim.check.probe.sketch import elements, local_part, sketch
from shim.check.trace import Layer, Perturbation
from shim.torch_private.draws import has_values


def before_next_forward(action: Callable[[], None]) -> None:
    """By then the script has also loaded its checkpoint."""

    @torch.compiler.disable
    def once(module: nn.Module, args: Any) -> None:
        handle.remove()
        action()

    handle = register_module_forward_pre_hook(once)


class Nudge:
    """Moves weights about as far as rounding them would. What that does to a float32 run is the measure of noise.

    Constants stay exact, and so does the arithmetic: a script that needs more digits of those has a fault.
    """

    def __init__(self, size: float, seed: int) -> None:
        self._size, self._generator = size, torch.Generator().manual_seed(seed)
        self._moved = WeakIdKeyDictionary()

    def apply(self, models: Iterable[nn.Module], trained: Iterable[Tensor]) -> None:
        layers = [layer for model in models for layer in model.modules() if type(layer).__module__.startswith("torch.")]
        for weight in (*trained, *(weight for layer in layers for weight in layer.parameters(recurse=False))):
            if weight not in self._moved and weight.is_floating_point() and has_values(weight):
                self._moved[weight] = True
                local = local_part(weight.data)
                noise = torch.rand(local.shape, generator=self._generator, device="cpu").to(local.device)
                local.mul_(1 + self._size * (2 * noise - 1))


def _first_float(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value if value.is_floating_point() and value.numel() and has_values(value) else None
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return next((found for found in map(_first_float, items) if found is not None), None)


class LayerWatcher:
    """Sketches what goes into and comes out of each module, the first time that it is called."""

    def __init__(self) -> None:
        self._layers = WeakIdKeyDictionary()
        self._handle = register_module_forward_hook(torch.compiler.disable(self._note))

    def _note(self, module: nn.Module, args: Any, result: Any) -> None:
        if module in self._layers or torch.jit.is_tracing() or (output := _first_float(result)) is None:
            return
        with torch.no_grad(), disable_casts():
            given = _first_float(args)
            largest = elements(output).abs().max().item()
            self._layers[module] = Layer(
                None if given is None else sketch(given).to("cpu"),
                sketch(output).to("cpu"),
                largest if math.isfinite(largest) else math.inf,
            )

    def close(self, names: dict[int, str]) -> dict[str, Layer]:
        """Stop, and give the layers that have one of these `names`, which are by id."""
        self._handle.remove()
        return {names[id(module)]: layer for module, layer in self._layers.items() if id(module) in names}


class PerturbationWatcher:
    """How little the weights move between two forward passes of one step, as they do for a finite difference."""

    def __init__(self, models: Callable[[], list[nn.Module]]) -> None:
        self._models = models
        self._samples: dict[int, Tensor] = {}
        self._least = Perturbation()
        self.close = register_module_forward_pre_hook(torch.compiler.disable(self._note)).remove

    def _note(self, module: nn.Module, args: Any) -> None:
        if not any(module is model for model in self._models()) or torch.jit.is_tracing():
            return
        weights = [weight for weight in module.parameters() if weight.dim() > 1 and has_values(weight)]
        if not weights:
            return
        chosen = weights[:: len(weights) // 32 + 1]
        sample = torch.cat([elements(weight)[:256].to("cpu", torch.float64) for weight in chosen])
        earlier, self._samples[id(module)] = self._samples.get(id(module), sample), sample
        if earlier.shape == sample.shape and (moved := (sample - earlier).norm() / sample.norm()) > 0:
            is_half = any(each.element_size() < 4 or torch.is_autocast_enabled(each.device.type) for each in chosen)
            self._least = min(self._least, Perturbation(moved.item(), not is_half))

    def take(self) -> Perturbation:
        """The least since the last call."""
        least, self._least, self._samples = self._least, Perturbation(), {}
        return least
