"""One replayed forward in the script's autograd graph.

A backward pass that the capture was not made for, such as a gradient penalty's, gets the forward computed again
eagerly, from the same inputs and random numbers. The region hears of it, so that this happens once and not every step.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from shim.graphs import attention, gpu
from shim.graphs.capture import Capture, Uncaptured, Usage, gradients, own_casts
from shim.graphs.trial import Traits
from shim.torch_private import graphs as private
from shim.torch_private import versions

Grads = Sequence[Tensor | None]
Graph = tuple[list[Tensor], list[Tensor]]  #: trained inputs, and the outputs that were computed from them


class Owner(Protocol):
    def expect(self, usage: Usage) -> None: ...

    def give_up(self, reason: str) -> None: ...


class Pass:
    """One forward, until its last backward. It holds its capture's arena meanwhile."""

    def __init__(
        self, owner: Owner, capture: Capture | Uncaptured, traits: Traits, args: Sequence[Any], fuses_attention: bool
    ) -> None:
        self.owner, self.capture, self.traits, self.args = owner, capture, traits, args
        self._program, self._fuses_attention = capture.program, fuses_attention
        device = capture.program.gpu
        self._random_state = device.generator.get_state() if traits.is_random else None
        kind = device.device.type
        self._autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        self._recomputed: Graph | None = None
        #: By backward pass and output: the gradient that came from other outputs, which the capture adds by itself.
        self.counted: dict[tuple[int, int], Tensor] = {}

    def forward(self) -> Sequence[Tensor]:
        """Call it once the arena is held."""
        args, traits = self.args, self.traits
        try:
            outputs = private.apply(_Replay, self, *map(args.__getitem__, self._program.trained))
        finally:
            if not traits.differentiable:
                self.capture.arena.holder = None
        if traits.versioned:
            versions.increment_versions([args[i] for i in traits.versioned])
        return self._linked(list(outputs)) if any(traits.upstream) else outputs

    def _linked(self, outputs: list[Tensor]) -> list[Tensor]:
        widened, upstream = self.capture.program.widened, self.traits.upstream
        sources = [[i for i in places if not widened[i]] for places in upstream]  # nothing came from a last cast
        involved = {i for place, places in enumerate(sources) if places for i in (place, *places)}
        for place in sorted(involved, key=lambda i: len(upstream[i])):
            outputs[place] = _Link.apply(
                self, place, sources[place], outputs[place], *[outputs[i] for i in sources[place]]
            )
        return outputs

    def backward(self, incoming: Grads) -> Grads:
        used = tuple(i for i, grad in enumerate(incoming) if grad is not None)
        if not used:
            return [None] * len(self._program.trained)
        self._check_not_over()
        capture, keeps = self.capture, private.backward_keeps_graph()
        fits = used == capture.usage.outputs and keeps <= capture.usage.retains
        if fits and capture.arena.holder is self and self._recomputed is None and not torch.is_grad_enabled():
            grads: Grads = capture.backward(incoming)
        else:
            self.owner.expect(Usage(used, keeps))
            inputs, outputs = self.recomputed()
            grads = self.differentiate([outputs[i] for i in used], inputs, [incoming[i] for i in used], keeps)
        if not keeps:
            if capture.arena.holder is self:
                capture.arena.holder = None
            if {*used} >= {*self.traits.final}:  # else the rest may get a backward pass of its own
                self.args, self._recomputed = (), None
                del self.capture  # the script may hold its loss for long
        return grads

    def differentiate(self, outputs: list[Tensor], inputs: list[Tensor], incoming: list[Any], keep: bool) -> Grads:
        if torch.is_grad_enabled():
            self.owner.give_up("its gradients are differentiated again")
        return gradients(outputs, inputs, incoming, retain_graph=keep, create_graph=torch.is_grad_enabled())

    def _check_not_over(self) -> None:
        if not self.args:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the first backward."
            )

    def recomputed(self) -> Graph:
        """With `create_graph` the script's next pass will free this graph, so each such pass gets its own."""
        self._check_not_over()
        if torch.is_grad_enabled():
            return self._recompute()
        self._recomputed = self._recomputed or self._recompute()
        return self._recomputed

    def _recompute(self) -> Graph:
        program, inputs = self._program, list(self.args)
        # The attention kernel has no second derivative. That one pass does without it, and so without its masks.
        fuses = self._fuses_attention and not torch.is_grad_enabled()
        eager = attention.fused(program.eager) if fuses else program.eager
        earlier = self.capture.snapshot if self.capture.arena.holder is self else {}
        for i in {*earlier, *self.traits.written} - {*program.trained}:
            inputs[i] = earlier.get(i, inputs[i]).clone()
        with torch.enable_grad(), torch.autocast(*self._autocast), own_casts():
            for i in program.trained:
                inputs[i] = inputs[i].view_as(inputs[i])  # or the script's hooks on it would run twice
            with gpu.random_state(program.gpu, self._random_state):
                return [inputs[i] for i in program.trained], program.tensors_among(eager(*inputs))


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Pass, *trained: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        outputs = call.capture.forward(call.args)
        if len(call.traits.differentiable) < len(outputs):
            ctx.mark_non_differentiable(*[o for i, o in enumerate(outputs) if i not in call.traits.differentiable])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *ctx.call.backward(incoming)


class _Link(torch.autograd.Function):
    """Joins an output to the outputs that it was computed from, such as logits to features.

    The capture's backward runs through both at once. Only if the script looks at the gradient of the features is that
    worked out, and then it is taken off again on its way into the capture.
    """

    @staticmethod
    def forward(ctx: Any, call: Pass, place: int, places: list[int], output: Tensor, *sources: Tensor) -> Tensor:
        ctx.call, ctx.place, ctx.places, ctx.sources = call, place, places, sources
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        call, task, shares = ctx.call, private.backward_id(), [None] * len(ctx.places)
        if (counted := call.counted.pop((task, ctx.place), None)) is not None:
            grad = grad - counted
        is_wanted = private.backward_names_inputs() or any(map(private.is_watched, ctx.sources))
        if grad is not None and ctx.places and is_wanted:
            call.owner.give_up("the script takes the gradient of a result that other results were computed from")
            outputs = call.recomputed()[1]
            shares = call.differentiate([outputs[ctx.place]], [outputs[i] for i in ctx.places], [grad], keep=True)
            for i, share in zip(ctx.places, shares, strict=True):
                if share is not None:
                    call.counted[task, i] = share + call.counted.get((task, i), 0)
        if not private.backward_keeps_graph():
            ctx.sources = ()
        return None, None, None, grad, *shares
