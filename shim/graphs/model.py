"""`amp.speed_up`: the runner that takes each call of a model, and the cases that it leaves to Python."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shim.core import events
from shim.core.model.forward import Forward
from shim.graphs import gpu
from shim.graphs.report import Report
from shim.graphs.tracer import Tracer
from shim.torch_private import RELEASE, modules
from shim.torch_private import graphs as private

OLDEST_TORCH = (2, 8)
_tracers: weakref.WeakValueDictionary[Any, Tracer] = weakref.WeakValueDictionary()


class Runner:
    """Looks at the model on its first call, when it has reached its device and its wrappers."""

    def __init__(self, name: str) -> None:
        self._unheard = _Unheard(name)
        weakref.finalize(self, events.remove, self._unheard).atexit = False
        self._tracer: Tracer | None = None
        self._hooks: list[dict[int, Any]] = []
        self._obstacle = ""

    def __call__(self, forward: Forward, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling() or _must_run_as_written():
            return forward.run(*args, **kwargs)
        tracer = self._tracer or self._look_at(forward)
        if self._obstacle or any(self._hooks):
            tracer.report.runs_eagerly(self._obstacle or "one of its layers has a forward or backward hook")
            if self._obstacle == _NO_GPU and _is_on_gpu(forward.__self__):
                self._look_at(forward)
            return forward.run(*args, **kwargs)
        return tracer(forward, args, kwargs)

    def _look_at(self, forward: Forward) -> Tracer:
        events.remove(self._unheard)
        model = forward.__self__
        parts = list(model.modules())  # once, since a script may build a model for each batch
        self._obstacle = _obstacle(model, {*map(type, parts)})
        self._hooks = private.hook_tables(parts[1:])  # the model's own hooks run outside its forward
        weights = [weight for part in parts for _, weight in modules.parameters(part)]
        shapes = [weight.shape for weight in weights if not nn.parameter.is_lazy(weight)]
        kind = type(model), forward.settings, tuple(shapes)
        self._tracer = _tracers[kind] = _tracers.get(kind) or Tracer(type(model).__name__)
        return self._tracer


class _Unheard(events.Listener):
    """Speaks if training goes on and the runner gets no call that it can take."""

    def __init__(self, name: str) -> None:
        self._name, self._passes = name, 0
        events.add(self)

    def pass_ended(self, backward: events.BackwardPass) -> None:
        self._passes += 1
        if self._passes == _PATIENCE:
            events.remove(self)
            Report(self._name).runs_eagerly(_NEVER_CALLED, "so far ")


_PATIENCE = 20  # backward passes
_NEVER_CALLED = (
    "the script has not called it, or only its parts or DataParallel's replicas, or only under a checkpoint, a "
    "transform, anomaly detection or torch.compile"
)
_NO_GPU = "it is not on a GPU"


def _must_run_as_written() -> bool:
    return (
        private.is_intercepted()
        or gpu.is_capturing()
        or torch.is_anomaly_enabled()
        or torch.is_inference_mode_enabled()
    )


def _is_on_gpu(model: nn.Module) -> bool:
    weight = next(model.parameters(), None)
    return torch.cuda.is_available() if weight is None else gpu.of(weight.device) is not None


def _obstacle(model: nn.Module, kinds: set[type]) -> str:
    if not _is_on_gpu(model):
        return _NO_GPU
    if RELEASE < OLDEST_TORCH:
        return f"this is torch {torch.__version__}, and speeding up needs {'.'.join(map(str, OLDEST_TORCH))} or later"
    if any(issubclass(kind, torch.jit.ScriptModule) for kind in kinds):
        return "it has TorchScript in it"
    is_shared = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if is_shared and any("SyncBatchNorm" in kind.__name__ for kind in kinds):
        return "its batch norms communicate between processes"
    return ""
