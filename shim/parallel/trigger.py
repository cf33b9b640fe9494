"""Starts the reducer of torch's DDP from the backward pass.

Torch's DDP decides in `forward` that one backward follows and which parameters it will reach. Apex's decided
nothing there, so its scripts run two backwards on one forward, call `.module` directly, use parameters in the
loss, and switch the all-reduce off after the forward. Here the first gradient of any backward starts the
reduction, and the end of that backward completes it.
"""

import functools
import weakref
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from shim.torch_private.autocast import inside_backward
from shim.torch_private.distributed import reduced_parameters
from shim.torch_private.parallel import ManualReducer, after_backward

_triggers: "weakref.WeakSet[Trigger]" = weakref.WeakSet()


def _own_values(gradients: tuple[torch.Tensor | None, ...]) -> tuple[torch.Tensor | None, ...]:
    """The sparse gradients of embeddings that were added up share their values, which the reducer divides in place."""
    return tuple(None if gradient is None else gradient.clone() for gradient in gradients)


class Trigger:
    """With `overlap`, buckets are reduced while backward still runs; without, all at its end."""

    def __init__(self, ddp: DistributedDataParallel, overlap: bool) -> None:
        self._ddp = weakref.ref(ddp)
        self._group = ddp.process_group
        self._reducer = ManualReducer(ddp)
        self._may_overlap = self._overlap = overlap
        self._arrived: set[int] = set()
        self._end_queued = False
        parameters = self._reducer.parameters
        self._ones = torch.ones(len(parameters), dtype=torch.int32, device=parameters[0].device)
        reduced = set(map(id, parameters))
        self._frozen = [p for p in reduced_parameters(ddp.module) if id(p) not in reduced and not p.requires_grad]
        self._removals = []
        for index, parameter in enumerate(parameters):
            accumulator = torch.autograd.graph.get_gradient_edge(parameter).node  # the reducer keeps it alive
            hook = accumulator.register_prehook(functools.partial(self._on_gradient, weakref.proxy(self), index))
            self._removals.append(weakref.finalize(self, hook.remove))
            if self._reducer.sparse[index]:
                self._removals.append(weakref.finalize(self, accumulator.register_prehook(_own_values).remove))
        _triggers.add(self)

    def is_outdated(self) -> bool:
        """Whether a parameter that the reducer left out has been unfrozen."""
        return any(parameter.requires_grad for parameter in self._frozen)

    def retire(self) -> list[torch.Tensor]:
        """Stop, although earlier graphs may keep it alive. Returns the parameters that it reduced."""
        for remove in self._removals:
            remove()
        return self._reducer.parameters

    def watch(self, outputs: Iterable[object]) -> None:
        """Tie the reduction's end to the backward that reaches `outputs`, not to one that a checkpoint nests in it."""
        if self._end_queued and not inside_backward():  # the last backward raised
            self._reducer.disarm()
            self._arrived, self._end_queued = set(), False
        for output in outputs:
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.register_hook(self._queue_end)

    def _queue_end(self, _gradient: object = None) -> None:
        if not self._end_queued:
            # A rank that leaves a parameter unused sends that bucket at the end. So only the wrapper whose end comes
            # first may send any earlier, or the ranks would pair the buckets of different wrappers.
            self._overlap = self._may_overlap and not any(other._end_queued for other in _triggers)
            self._end_queued = True
            after_backward(self._end)

    @staticmethod
    def _on_gradient(trigger: "Trigger", index: int, _gradients: object) -> None:
        ddp = trigger._ddp()
        if ddp is None:
            return
        reduced = ddp.require_backward_grad_sync
        if ddp.require_forward_param_sync != reduced:  # as in torch's DDP, it tells whether the last pass was reduced
            ddp.require_forward_param_sync = reduced
        if not reduced:
            return
        if not trigger._arrived:
            trigger._queue_end()
            if trigger._overlap:
                trigger._reducer.arm()
        elif trigger._overlap and index in trigger._arrived:
            raise RuntimeError(
                "A parameter got two gradients in one backward, as happens when reentrant checkpoints share it, "
                "and the first is already being all-reduced. Pass delay_allreduce=True to DistributedDataParallel."
            )
        trigger._arrived.add(index)

    def _end(self) -> None:
        arrived, self._arrived, self._end_queued = self._arrived, set(), False
        if not arrived:
            return
        if any(parameter.requires_grad and parameter.grad is not None for parameter in self._frozen):
            self._reducer.disarm()
            raise RuntimeError(
                "A parameter was unfrozen since DistributedDataParallel was last called, and its gradient would not be "
                "all-reduced. After unfreezing, call the wrapper itself, not its .module."
            )
        parameters = self._reducer.parameters
        absent = [index for index, parameter in enumerate(parameters) if parameter.grad is None]
        if not self._overlap:
            self._reducer.arm()
        for index in reversed(range(len(parameters))):
            if not (self._overlap and index in arrived):
                self._reducer.hand_in(index)
        after_backward(functools.partial(self._tidy, absent))  # the reducer has queued its own last step by now

    def _tidy(self, absent: list[int]) -> None:
        """The reducer gives zeros to a parameter that no rank used. Optimizers must see None, or they decay it."""
        users = self._ones.clone()
        if absent:
            users[absent] = 0
        dist.all_reduce(users, group=self._group)
        if absent:  # otherwise, don't wait for the GPU
            for parameter, count in zip(self._reducer.parameters, users.tolist(), strict=True):
                if not count:
                    parameter.grad = None
        self._reducer.sort_buckets()
