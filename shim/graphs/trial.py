"""Running a program on copies of a real batch and of the weights: to learn its traits, and to check and time it."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shim.graphs import gpu
from shim.graphs.capture import Arena, Capture, Function, Usage, densely, gradients, own_casts
from shim.graphs.program import Program, Unfit
from shim.torch_private import graphs as private

_MARGIN = 6  # a candidate may be this many times as far from eager as one rounding of the inputs moves eager itself
_LARGEST_GRADIENT = 2048.0  # well inside float16's range


@dataclass(frozen=True)
class Traits:
    """What one run shows about a program."""

    written: list[int]  #: the inputs that it changes, such as batch-norm statistics
    versioned: list[int]  #: those of them whose version counters say so
    differentiable: list[int]  #: the outputs that require a gradient
    upstream: list[list[int]]  #: for each output, the other outputs that it was computed from
    is_random: bool

    @property
    def final(self) -> tuple[int, ...]:
        """The differentiable outputs that no other was computed from: a loss, say, and not its logits."""
        return tuple(i for i in self.differentiable if not any(i in sources for sources in self.upstream))


def copies_of(program: Program, args: Sequence[Any]) -> list[Any]:
    copies = [arg.detach().clone() if isinstance(arg, Tensor) else arg for arg in args]
    for i in program.trained:
        copies[i].requires_grad_()
    return copies


def warm_up(program: Program, function: Function, args: Sequence[Any], usage: Usage) -> None:
    """Let the libraries choose their algorithms and load their kernels, which they can't do in a capture."""
    program.gpu.release_unused_memory()  # each stream has a cache of its own
    with gpu.random_state(program.gpu), own_casts(), program.gpu.side_stream():
        inputs = copies_of(program, args)
        outputs = function(*inputs)
        used = [outputs[i] for i in usage.outputs]
        gradients(used, [inputs[i] for i in program.trained], list(map(torch.zeros_like, used)))
        del inputs, outputs, used
    program.gpu.release_unused_memory()


def traits_of(program: Program, function: Function, args: Sequence[Any]) -> Traits:
    """Raises `Unfit` if a replay could not do all that `function` does."""
    if any(
        type(args[i]) not in (Tensor, torch.nn.Parameter) or args[i].layout != torch.strided for i in program.tensors
    ):
        raise Unfit("it reads a sparse tensor or a tensor subclass")
    inputs = copies_of(program, args)
    versions = {i: private.version(tensor) for i, tensor in enumerate(inputs) if isinstance(tensor, Tensor)}
    generators = program.gpu.generator, torch.default_generator
    with gpu.random_state(program.gpu), own_casts(), torch.autograd.graph.saved_tensors_hooks(_drop, _drop):
        states = [generator.get_state() for generator in generators]
        outputs = function(*inputs)
        is_random, on_host = (not g.get_state().equal(state) for g, state in zip(generators, states, strict=True))
    if on_host and generators[0] is not generators[1]:
        raise Unfit("it draws random numbers on the CPU")
    if not all(isinstance(o, Tensor) and o.device == program.gpu.device and o.layout == torch.strided for o in outputs):
        raise Unfit("it has a result that is not a dense tensor on the GPU")

    versioned = [i for i, version in versions.items() if private.version(inputs[i]) != version]
    changes = torch.stack([_unlike(inputs[i], args[i]).any() for i in program.tensors]).tolist()
    written = sorted({*versioned, *itertools.compress(program.tensors, changes)})
    if not {*written} <= {*program.state} - {*program.trained}:
        raise Unfit("it changes its input or a weight in place")
    if written and program.checkpoints:
        raise Unfit("it has both checkpoints and running statistics, which a backward pass may update again")
    _check_sharing([outputs[i] for i in range(len(outputs))], [inputs[i] for i in program.tensors], "a result")
    _check_sharing([args[i] for i in written], [args[i] for i in {*program.tensors} - {*written}], "a buffer")
    differentiable = [i for i, output in enumerate(outputs) if output.requires_grad]
    upstream = [_sources(output, outputs) if len(differentiable) > 1 else [] for output in outputs]
    return Traits(written, versioned, differentiable, upstream, is_random)


def _drop(_: Any) -> Any:
    """No backward pass follows, so no activation need be kept."""


def _unlike(one: Tensor, other: Tensor) -> Tensor:
    return (one != other) & ~(one.isnan() & other.isnan())


def _check_sharing(tensors: list[Tensor], others: list[Tensor], what: str) -> None:
    """A copy would not see a write through the tensor that it shared memory with."""
    own, rest = ([t.untyped_storage().data_ptr() for t in group if t.numel()] for group in (tensors, others))
    if len({*own} - {*rest}) < len(own):
        raise Unfit(f"{what} shares its memory with another tensor")


def _sources(output: Tensor, outputs: Sequence[Tensor]) -> list[int]:
    edges: set[tuple[Any, int]] = set()
    pending = [output.grad_fn]
    while pending:
        for edge in {*getattr(pending.pop(), "next_functions", ())} - edges:
            edges.add(edge)
            pending.append(edge[0])
    return [i for i, other in enumerate(outputs) if other.grad_fn and (other.grad_fn, other.output_nr) in edges]


class Trial:
    """Eager's results on one batch, and how far rounding alone moves them. Use it inside `gpu.random_state`."""

    def __init__(self, program: Program, eager: Function, args: Sequence[Any], traits: Traits, usage: Usage) -> None:
        self.program, self.args, self.traits, self.usage = program, args, traits, usage
        self._eager, self._random_state = eager, program.gpu.generator.get_state()
        self._noise = torch.Generator(program.gpu.device).manual_seed(0)
        self._incoming: dict[int, Tensor] = {}
        self._expected = self._find_scale(eager)
        moved = _distances(self._results(eager, self._rounded_otherwise()), self._expected)
        sizes = _distances([None] * len(self._expected), self._expected)
        usual = statistics.median([m / s for m, s in zip(moved, sizes, strict=True) if s] or [0])
        floor = max(usual, program.precision)
        least = _least_sizes(self._expected, sizes, len(program.trained))
        self._allowed = [
            _MARGIN * max(m, floor * s, program.precision * low) for m, s, low in zip(moved, sizes, least, strict=True)
        ]

    def against(self, eager: Function) -> Trial:
        """The same batch and random numbers, with another reference."""
        self.program.gpu.generator.set_state(self._random_state)
        return Trial(self.program, eager, self.args, self.traits, self.usage)

    def eager_seconds(self) -> float:
        return self._fastest(lambda inputs: self._pass(self._eager, inputs), copies_of(self.program, self.args))

    def _find_scale(self, eager: Function) -> list[Tensor | None]:
        """Like a loss scale, the incoming gradients should be as large as they can be."""
        for _ in range(5):
            results = self._results(eager, copies_of(self.program, self.args))
            grads = [grad for grad in results[len(results) - len(self.program.trained) :] if grad is not None]
            if any(grad.layout != torch.strided for grad in grads):
                raise Unfit("it has a sparse gradient")
            peaks = [grad.abs().max().float() for grad in grads if grad.numel()]
            if not peaks or torch.stack(peaks).max() < _LARGEST_GRADIENT:
                return results
            self._incoming = {i: grad / 32 for i, grad in self._incoming.items()}
        raise NotFinite

    def _rounded_otherwise(self) -> list[Any]:
        inputs = copies_of(self.program, self.args)
        for tensor in (inputs[i].data for i in self.program.tensors if inputs[i].is_floating_point()):
            step = torch.randn(tensor.shape, generator=self._noise, device=tensor.device) * self.program.precision
            tensor.copy_(tensor * (1 - step.abs()) if tensor.numel() == 1 else _nudged(tensor, step))
        return inputs

    def _pass(self, function: Function, inputs: list[Any]) -> tuple[Sequence[Tensor], Sequence[Tensor | None]]:
        with own_casts():
            outputs = function(*inputs)
        for i in {*self.usage.outputs} - {*self._incoming}:
            noise = torch.empty_like(outputs[i]).normal_(generator=self._noise)
            self._incoming[i] = noise.mul_(256 / max(noise.numel(), 1) ** 0.5)
        used, incoming = ([tensors[i] for i in self.usage.outputs] for tensors in (outputs, self._incoming))
        return outputs, gradients(used, [inputs[i] for i in self.program.trained], incoming)

    def _results(self, function: Function, inputs: list[Any]) -> list[Tensor | None]:
        self.program.gpu.generator.set_state(self._random_state)
        outputs, grads = self._pass(function, inputs)
        return [*map(densely, outputs), *(inputs[i] for i in self.traits.written), *grads]

    def _fastest(self, work: Callable[[list[Any]], object], inputs: list[Any]) -> float:
        times = [self.program.gpu.seconds(lambda: work(inputs))]
        while len(times) < 2 or (len(times) < 30 and sum(times) < 0.4):
            times.append(self.program.gpu.seconds(lambda: work(inputs)))
        return min(times)

    def check(self, function: Function) -> None:
        """Raises `Unfit` unless `function` agrees with eager."""
        self._check(self._results(function, copies_of(self.program, self.args)))

    def uncaptured_seconds(self, function: Function) -> float:
        self.check(function)
        return self._fastest(lambda inputs: self._pass(function, inputs), copies_of(self.program, self.args))

    def captured_seconds(self, function: Function) -> float:
        """Raises `Unfit` unless a replay of `function` agrees with eager, and leaves room for an eager call."""
        program, written = self.program, self.traits.written
        warm_up(program, function, self.args, self.usage)
        inputs, reserved = copies_of(program, self.args), program.gpu.reserved_bytes()
        capture = Capture(program, function, inputs, program.state, written, self.usage, Arena(program.gpu))
        if program.gpu.reserved_bytes() - reserved > program.gpu.free_bytes():
            raise Unfit("a graph would leave too little memory for a batch of another shape")

        @torch.no_grad()
        def replay(inputs: list[Any]) -> list[Tensor | None]:
            outputs = capture.forward(inputs)
            grads = capture.backward(self._incoming) if self.usage.outputs else [None] * len(program.trained)  # type: ignore[arg-type]
            return [*outputs, *(inputs[i] for i in written), *grads]

        program.gpu.generator.set_state(self._random_state)
        self._check(replay(inputs))
        return self._fastest(replay, inputs)

    def _check(self, results: list[Tensor | None]) -> None:
        pairs = list(zip(results, self._expected, strict=True))
        if any((got is None) != (want is None) for got, want in pairs):
            raise Unfit("it gave gradients to other tensors than eager did")
        if any(got.is_contiguous() < want.is_contiguous() for got, want in pairs[: len(self.program.widened)]):  # type: ignore[union-attr]
            raise Unfit("a result had another layout than eager's")
        distances = _distances(results, self._expected)
        if far := [(d, allowed) for d, allowed in zip(distances, self._allowed, strict=True) if not d <= allowed]:
            raise Unfit(
                f"{len(far)} of its {len(distances)} results and gradients differed from eager's by more than rounding "
                f"(the first by {far[0][0]:.2g}, where {far[0][1]:.2g} is allowed)"
            )


class NotFinite(Unfit):
    """Nothing can be checked on this batch. Another may do."""

    def __init__(self) -> None:
        super().__init__("its gradients are not finite")


def _least_sizes(results: Sequence[Tensor | None], norms: list[float], grads: int) -> list[float]:
    """A gradient that should be zero, as of a bias before a batch norm, is rounding from sums of the usual size."""
    roots = [max(result.numel(), 1) ** 0.5 for result in results if result is not None]
    first = sum(result is not None for result in results[: len(results) - grads])
    usual = statistics.median([norm / root for norm, root in zip(norms[first:], roots[first:], strict=True)] or [0])
    return [0.0] * first + [usual * root for root in roots[first:]]


def _nudged(tensor: Tensor, step: Tensor) -> Tensor:
    """Whole numbers stay, since they are often masks, counts or indices."""
    return torch.where(tensor == tensor.round(), tensor, tensor * (1 + step))


def _distances(found: Sequence[Tensor | None], expected: Sequence[Tensor | None]) -> list[float]:
    """The norm of each difference, None being zero. An infinity or a NaN matches only its like."""
    norms = []
    for got, want in zip(found, expected, strict=True):
        if want is None:
            continue
        wide = torch.promote_types(want.dtype, torch.float32)
        if got is None:
            difference = want.to(wide).nan_to_num(0, 0, 0)
        else:
            difference = (got.to(wide) - want).masked_fill_(~_unlike(got, want), 0)
        norms.append(torch.linalg.vector_norm(difference).double())
    return torch.stack(norms).tolist() if norms else []
