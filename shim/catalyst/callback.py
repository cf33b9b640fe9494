"""What the engines do at a runner's events. They add this callback themselves."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

from catalyst.callbacks import BackwardCallback, OptimizerCallback
from catalyst.core.callback import Callback, CallbackOrder
from catalyst.core.misc import get_original_callback
from torch.nn.parallel import DistributedDataParallel

from shim.core.loop.record import find
from shim.torch_private import versions


def members(value: Any) -> list[Any]:
    """A runner's models or optimizers, which it holds alone, in a dict or not at all."""
    return list(value.values()) if isinstance(value, dict) else [] if value is None else [value]


def callbacks_of(runner: Any, kind: type) -> list[Any]:
    originals = map(get_original_callback, runner.callbacks.values())
    return [callback for callback in originals if isinstance(callback, kind)]


def _clipping(runner: Any, kind: Any) -> list[Any]:
    return [callback for callback in callbacks_of(runner, kind) if callback.grad_clip_fn is not None]


def _loss_scales(runner: Any) -> dict[str, float]:
    if not runner.is_train_loader or runner.optimizer is None:
        return {}
    record = next(filter(None, map(find, members(runner.optimizer))), None)  # not a later run's scalers
    scales = [] if record is None else [scaler.value for scaler in record.scalers]
    return {"loss_scale" if len(scales) == 1 else f"loss_scale/{i}": scale for i, scale in enumerate(scales)}


class AmpCallback(Callback):
    """Makes Catalyst's clipping work, logs the loss scales, and keeps distributed runs resumable."""

    def __init__(self) -> None:
        super().__init__(order=CallbackOrder.Optimizer + 1)  # after the step, before the checkpoint
        self._seeds: dict[str, int] = {}
        self._lent: list[Any] = []  # the callbacks that were given a `model`

    def on_experiment_start(self, runner: Any) -> None:
        # BackwardCallback clips `self.model.parameters()` but has no model. OptimizerCallback never clips.
        masters = SimpleNamespace(
            parameters=lambda: runner.engine.masters(p for model in members(runner.model) for p in model.parameters())
        )
        self._lent = [each for each in _clipping(runner, BackwardCallback) if getattr(each, "model", None) is None]
        for callback in self._lent:
            callback.model = masters
        for callback in _clipping(runner, OptimizerCallback):
            callback.optimizer = callback.optimizer.clipping(callback.grad_clip_fn)

    def on_loader_start(self, runner: Any) -> None:
        # On several ranks, accelerate shuffles with a generator of its own, which no checkpoint holds.
        generator = getattr(runner.loader, "synchronized_generator", None)
        if generator is not None:
            seed = self._seeds.setdefault(runner.loader_key, generator.initial_seed())
            generator.manual_seed((seed + runner.epoch_step) % 2**64)

    def on_batch_end(self, runner: Any) -> None:
        runner.batch_metrics.update(_loss_scales(runner))

    def on_loader_end(self, runner: Any) -> None:
        runner.loader_metrics.update(_loss_scales(runner))

    def on_epoch_end(self, runner: Any) -> None:
        # Every rank is about to write the same checkpoint file. The next forward would use rank 0's buffers.
        for model in members(runner.model):
            if isinstance(model, DistributedDataParallel) and model.broadcast_buffers:
                for buffer in model.buffers():
                    versions.broadcast_from_first(buffer, model.process_group)

    def on_experiment_end(self, runner: Any) -> None:
        while self._lent:
            del self._lent.pop().model

    on_exception = on_experiment_end
