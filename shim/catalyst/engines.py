"""Engines for ``runner.train(engine=...)``."""

from __future__ import annotations

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed.nn  # first imported during a run, its default arguments would keep the group alive
from accelerate.optimizer import AcceleratedOptimizer
from catalyst.callbacks import BackwardCallback
from catalyst.core.engine import Engine
from catalyst.core.misc import sort_callbacks_by_order
from catalyst.engines.torch import DistributedDataParallelEngine
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shim
from shim.catalyst.callback import AmpCallback, callbacks_of, members
from shim.catalyst.optimizer import AmpOptimizer
from shim.catalyst.options import split
from shim.core import policy
from shim.core.loop import upkeep
from shim.core.loop.record import find


def _inner(optimizer: Any) -> Any:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def _with_amp_callback(get_callbacks: Callable[[], Any]) -> OrderedDict[Any, Any]:
    return OrderedDict(sort_callbacks_by_order(get_callbacks()), _amp=AmpCallback())


def _load_either_form(ddp: DistributedDataParallel, state: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Catalyst saves the module inside a DDP wrapper, then loads that state into the wrapper."""
    if state.keys() & ddp.module.state_dict().keys():
        return ddp.module.load_state_dict(state, *args, **kwargs)
    return type(ddp).load_state_dict(ddp, state, *args, **kwargs)


class AmpEngine(Engine):
    """Trains in mixed precision in one process, on the GPU if there is one.

    Takes the options of `shim.initialize`, and those of accelerate's `Accelerator`, such as ``cpu=True``::

        runner.train(engine=AmpEngine("O2"), model=model, optimizer=optimizer, ...)
    """

    def __init__(self, opt_level: str = "O1", **options: Any) -> None:
        policy.level(opt_level)
        self.amp_options, others = split({"opt_level": opt_level, **options})
        # "no" must be explicit, or accelerate takes a precision from the environment or an earlier Accelerator.
        if (precision := others.setdefault("mixed_precision", "no")) != "no":
            raise policy.OptionError(
                f"mixed_precision={precision!r} would add accelerate's mixed precision to this engine's. Leave it out, "
                "and choose with opt_level: O1 or O2 for float16, O4 or O5 for bfloat16."
            )
        if unknown := others.keys() - self._keywords():  # now, not in each rank
            raise TypeError(
                f"{type(self).__name__} has no option {', '.join(sorted(unknown))}. It takes those of shim.initialize "
                f"and {', '.join(sorted(self._keywords()))}."
            )
        self._runner: Any = None
        super().__init__(**others)

    @classmethod
    def _keywords(cls) -> set[str]:
        signatures = (
            inspect.signature(base) for base in (Engine, DistributedDataParallelEngine) if issubclass(cls, base)
        )
        return {name for signature in signatures for name in signature.parameters} - {"args", "kwargs"}

    def spawn(self, fn: Any, *args: Any, **kwargs: Any) -> Any:
        """Start a run. `fn` is a method of the runner, which an engine meets nowhere else."""
        runner = self._runner = fn.__self__
        runner.get_callbacks = partial(_with_amp_callback, runner.get_callbacks)
        try:
            return super().spawn(fn, *args, **kwargs)
        finally:
            del runner.get_callbacks
            self._runner = None

    def setup(self, local_rank: int, world_size: int) -> None:
        """Begin a run in this process."""
        super().setup(local_rank, world_size)
        self._optimizers.clear()  # an earlier run's

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """Initialize `model`, before any DDP wraps it.

        The runner hands its models over one by one, but an optimizer may span several, so the first call takes all.
        """
        models, optimizers = [model], None
        if self._runner is not None and model in members(self._runner.model):
            models = members(self._runner.model)
            optimizers = [_inner(optimizer) for optimizer in members(self._runner.optimizer)] or None
        if foreign := [each for each in optimizers or () if not isinstance(each, torch.optim.Optimizer)]:
            raise TypeError(
                f"Catalyst prepares only instances of torch.optim.Optimizer, and {type(foreign[0]).__name__} is none. "
                "Derive it from Optimizer, or call shim.initialize yourself in a loop of your own."
            )
        if model is models[0]:
            if self.device_placement:
                for each in models:
                    each.to(self.device)
            shim.initialize(models, optimizers, **self.amp_options)
        prepared = super().prepare_model(model, *args, **kwargs)
        if isinstance(prepared, DistributedDataParallel):
            prepared.load_state_dict = partial(_load_either_form, prepared)  # type: ignore[method-assign]
        return prepared

    def prepare_optimizer(self, optimizer: Any, device_placement: bool | None = None) -> AmpOptimizer:
        """Wrap one of the runner's optimizers, which `prepare_model` has initialized."""
        optimizer = _inner(optimizer)
        if self._runner is None or optimizer not in map(_inner, members(self._runner.optimizer)):
            raise RuntimeError(
                f"{type(self).__name__} prepares only the optimizers of a running runner. Pass this one in "
                "runner.train(optimizer=...), or call shim.initialize yourself in a loop of your own."
            )
        prepared = AmpOptimizer(optimizer, self.device_placement if device_placement is None else device_placement)
        self._optimizers.append(prepared)
        return prepared

    def backward(self, loss: torch.Tensor, optimizer: Any = None, loss_id: int | None = None, **kwargs: Any) -> None:
        """Backpropagate `loss` with scaling. Other keywords go to `Tensor.backward`.

        Args:
            optimizer: the optimizer or optimizers that this pass is for; by default, all of the runner's. Only they
                get unscaled gradients, and only they skip a step after an overflow.
            loss_id: the scaler to use; by default, the position of the loss's BackwardCallback among those, or 0.
        """
        chosen = self._optimizers if optimizer is None else optimizer
        optimizers = [_inner(each) for each in (chosen if isinstance(chosen, list | tuple) else members(chosen))]
        if loss_id is None:
            loss_id = self._loss_id(loss)
        if self.gradient_accumulation_steps != 1:
            loss = loss / self.gradient_accumulation_steps
        with shim.scale_loss(loss, optimizers, loss_id=loss_id) as scaled_loss:
            scaled_loss.backward(**kwargs)

    def _loss_id(self, loss: torch.Tensor) -> int:
        scalers = self.amp_options.get("num_losses", 1)
        if scalers == 1 or self._runner is None:
            return 0
        keys = list(dict.fromkeys(callback.metric_key for callback in callbacks_of(self._runner, BackwardCallback)))
        if len(keys) > scalers:
            raise policy.OptionError(
                f"num_losses={scalers}, but the runner backpropagates {len(keys)} losses: {', '.join(keys)}. "
                f"Pass num_losses={len(keys)} for a scaler each, or 1 for a shared one."
            )
        return next((i for i, key in enumerate(keys) if self._runner.batch_metrics.get(key) is loss), 0)

    def masters(self, parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """The tensors that hold the unscaled gradients of `parameters`: their masters, or themselves.

        Parameters that no optimizer owns are left out, since their gradients stay scaled.
        """
        holders = {}
        for optimizer in map(_inner, self._optimizers):
            holders.update({master: master for master in shim.master_params(optimizer)})
            if (record := find(optimizer)) is not None:
                table = upkeep.follow_edits(record)
                holders.update(zip(table.weights, table.masters, strict=True))
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else parameters
        return list(dict.fromkeys(holders[parameter] for parameter in parameters if parameter in holders))

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> torch.Tensor:
        """Clip the gradients that the optimizers will use for `parameters`, and return their norm."""
        return nn.utils.clip_grad_norm_(self.masters(parameters), max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        """Clamp the gradients that the optimizers will use for `parameters`."""
        nn.utils.clip_grad_value_(self.masters(parameters), clip_value)

    def mean_reduce_ddp_metrics(self, metrics: dict[str, Any]) -> dict[str, Any]:
        """Average over the ranks. Catalyst's own names a backend that accelerate 1.0 removed."""
        return DistributedDataParallelEngine.mean_reduce_ddp_metrics(self, metrics) if self.is_ddp else metrics


class DistributedAmpEngine(AmpEngine, DistributedDataParallelEngine):
    """`AmpEngine` on several processes, which it starts: one a GPU over NCCL, or `world_size` on the CPU over gloo.

    Also takes the options of Catalyst's `DistributedDataParallelEngine`.
    """

    def __init__(self, opt_level: str = "O1", **options: Any) -> None:
        if options.setdefault("cpu", not torch.cuda.is_available()):
            options["process_group_kwargs"] = {"backend": "gloo", **(options.get("process_group_kwargs") or {})}
            options["num_node_workers"] = options.get("num_node_workers") or options.get("world_size")
        super().__init__(opt_level, **options)

    def cleanup(self) -> None:
        """End a run in this rank. The runner's models lose their DDP wrappers.

        The wrappers would keep the destroyed group, and so its threads, alive. A gloo thread that is still dropping
        the last pass's tensors when Python shuts down aborts the process.
        """
        self.wait_for_everyone()
        held, unwrap = self._runner.model, self.unwrap_model
        self._runner.model = (
            {key: unwrap(each) for key, each in held.items()} if isinstance(held, dict) else unwrap(held)
        )
        for model in members(held):
            if isinstance(model, DistributedDataParallel):  # which callbacks may still hold
                del model.logger, model.reducer, model.process_group
        super().cleanup()
