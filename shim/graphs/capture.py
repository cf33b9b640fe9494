"""A program's forward and backward as two CUDA graphs, and the memory that such pairs take turns to use."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shim.graphs import rewrites
from shim.graphs.gpu import Gpu
from shim.graphs.program import Program
from shim.torch_private import compiler
from shim.torch_private import graphs as private

Function = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class Usage:
    """How the script goes backward through a program."""

    outputs: tuple[int, ...]  #: those that get a gradient
    retains: bool = False  #: whether it may go through one forward several times


class Arena:
    """Memory for one pass in flight, from its forward to its backward. Any number of captures can lie in it."""

    def __init__(self, gpu: Gpu) -> None:
        self.pool = gpu.new_pool()
        self.place = gpu, gpu.current_stream()  # a stream keeps its passes in order
        self._holder: weakref.ref[Any] | None = None

    @property
    def holder(self) -> Any:
        """The pass whose activations are here. One that the script has dropped holds nothing."""
        return None if self._holder is None else self._holder()

    @holder.setter
    def holder(self, holder: Any) -> None:
        self._holder = None if holder is None else weakref.ref(holder)


def gradients(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], incoming: Sequence[Tensor], **options: bool
) -> Sequence[Tensor | None]:
    """`autograd.grad` as a script calls it: outside autocast."""
    if not outputs:
        return [None] * len(inputs)
    retaining = compiler.retaining() if options.get("retain_graph") else contextlib.nullcontext()
    with torch.autocast(outputs[0].device.type, enabled=False), retaining:
        return torch.autograd.grad(outputs, inputs, incoming, allow_unused=True, **options)


@contextlib.contextmanager
def own_casts() -> Iterator[None]:
    """Autocast must neither give a capture a weight that it cast earlier, nor keep one from the capture's memory."""
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.clear_autocast_cache()


def densely(output: Tensor) -> Tensor:
    """Without the padding that a compiler may leave between its rows."""
    return output.detach() if output.is_contiguous() else output.detach().clone()


def _by_dtype(tensors: Iterable[tuple[int, Tensor | None]]) -> list[tuple[list[int], list[Tensor]]]:
    """Places and tensors, in the groups that one multi-tensor kernel can take."""
    groups: dict[torch.dtype, tuple[list[int], list[Tensor]]] = {}
    for place, tensor in tensors:
        if tensor is not None:
            places, members = groups.setdefault(tensor.dtype, ([], []))
            places.append(place)
            members.append(tensor)
    return list(groups.values())


class Capture:
    """Graphs of `function` for one shape of inputs. Making them runs no kernel, and so changes no tensor.

    The inputs at the places `resident` are read where they lie now, and the others are copied in. Results are copied
    out. So nothing that the script holds is in the arena, and nothing of the arena is needed once a pass is over.
    """

    def __init__(
        self,
        program: Program,
        function: Function,
        args: Sequence[Any],
        resident: Sequence[int],
        written: Sequence[int],
        usage: Usage,
        arena: Arena,
    ) -> None:
        self.program, self.usage, self.arena = program, usage, arena
        gpu, copied = program.gpu, sorted({*program.tensors} - {*resident})

        def forward() -> tuple[list[Any], list[Tensor], Sequence[Tensor]]:
            inputs = list(args)
            for i in program.tensors:  # new leaves, which have none of the script's hooks
                inputs[i] = args[i].data
            for i in copied:
                inputs[i] = torch.empty_like(inputs[i])
            before = [torch.empty_like(inputs[i]) for i in written]
            for places, targets in _by_dtype(zip(written, before, strict=True)):
                private.copy_all(targets, [inputs[i] for i in places])
            for i in program.trained:
                inputs[i].requires_grad_()
            return inputs, before, function(*inputs)

        def backward() -> tuple[list[Tensor], list[Tensor | None]]:
            used, leaves = [outputs[i] for i in usage.outputs], [inputs[i] for i in program.trained]
            incoming = [torch.empty_like(output) for output in used]
            grads = gradients(used, leaves, incoming, retain_graph=usage.retains)
            return incoming, list(map(_laid_out_like, grads, leaves))

        with own_casts():
            self._forward, (inputs, before, outputs) = gpu.capture(forward, arena.pool)
        self._uploads = rewrites.uploads_of(function)
        self._inputs = _by_dtype((i, gpu.borrow(inputs[i])) for i in copied)
        self._copied_back = _by_dtype((i, gpu.borrow(inputs[i])) for i in {*copied} & {*written})
        self._outputs = list(map(gpu.borrow, outputs))
        #: By place, the values that the inputs had when the forward began, for those that may have changed since.
        self.snapshot = {i: tensor for places, tensors in self._inputs for i, tensor in zip(places, tensors)}  # noqa: B905
        self.snapshot.update(zip(written, map(gpu.borrow, before), strict=True))
        if usage.outputs:
            self._backward, (incoming, grads) = gpu.capture(backward, arena.pool)
            self._incoming = list(map(gpu.borrow, incoming))
            self._grads = _by_dtype((i, gpu.borrow(grad)) for i, grad in enumerate(grads) if grad is not None)

    def forward(self, args: Sequence[Any]) -> list[Tensor]:
        """Call it with gradients off."""
        for places, buffers in self._inputs:
            private.copy_all(buffers, [args[i] for i in places])
        self._forward()
        for places, buffers in self._copied_back:
            private.copy_all([args[i].data for i in places], buffers)
        return [out.float() if wide else out.clone() for out, wide in zip(self._outputs, self.program.widened)]  # noqa: B905

    def backward(self, incoming: Sequence[Any]) -> list[Tensor | None]:
        """From the gradient of each output, that of each trained input."""
        for buffer, place in zip(self._incoming, self.usage.outputs, strict=True):
            buffer.copy_(incoming[place])
        self._backward()
        grads: list[Tensor | None] = [None] * len(self.program.trained)
        for places, buffers in self._grads:
            for place, grad in zip(places, private.clone_all(buffers), strict=True):
                grads[place] = grad
        return grads


def _laid_out_like(grad: Tensor | None, leaf: Tensor) -> Tensor | None:
    """Autograd would otherwise make this copy itself, outside the graph."""
    if grad is None or grad.stride() == leaf.stride():
        return grad
    if grad.is_contiguous() and leaf.is_contiguous():  # they differ only where a size is 1
        return grad.as_strided(leaf.shape, leaf.stride())
    return torch.empty_like(leaf).copy_(grad)


class Uncaptured:
    """One pass of `function` with no CUDA graph, in the form of a `Capture`."""

    def __init__(self, program: Program, function: Function, written: Sequence[int], usage: Usage) -> None:
        self.program, self.usage, self.arena = program, usage, Arena(program.gpu)
        self._function, self._written = function, written
        self.snapshot: dict[int, Tensor] = {}

    def forward(self, args: Sequence[Any]) -> list[Tensor]:
        for places, tensors in _by_dtype((i, args[i]) for i in self._written):
            self.snapshot.update(zip(places, private.clone_all(tensors), strict=True))
        inputs = list(args)
        for i in self.program.trained:
            inputs[i] = args[i].data.requires_grad_()
        with torch.set_grad_enabled(bool(self.usage.outputs)):
            outputs = self._function(*inputs)
        self._graph = [outputs[i] for i in self.usage.outputs], [inputs[i] for i in self.program.trained]
        return [out.float() if wide else densely(out) for out, wide in zip(outputs, self.program.widened, strict=True)]

    def backward(self, incoming: Sequence[Any]) -> Sequence[Tensor | None]:
        outputs, inputs = self._graph
        if not private.backward_keeps_graph():
            del self._graph
        return gradients(outputs, inputs, [incoming[i] for i in self.usage.outputs], retain_graph=self.usage.retains)
