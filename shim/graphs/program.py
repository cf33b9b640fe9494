"""A graph from Dynamo, taken apart into what a CUDA graph can replay and what Python must still work out."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from shim.core.policy import HALVES
from shim.graphs import gpu, rewrites
from shim.torch_private import compiler
from shim.torch_private.compiler import example


class Unfit(Exception):
    """Why something is not sped up, as a clause that can follow "because"."""


class Program:
    """One traced stretch of a forward, as a function from a flat list of inputs to a flat list of outputs.

    Attributes:
        eager: The whole stretch, an operation at a time.
        on_device: The part that can be captured. It returns only the tensors, and before any last cast to float32.
        widened: For each of those tensors, whether that cast is owed. It is done by the copy out of the graph.
        tensors: The places of the inputs that live on the GPU.
        state: Those of them that are parameters or buffers, which a graph reads where they lie.
        varying: Those of them whose sizes may differ from call to call.
        trained: Those of them that require a gradient.
    """

    def __init__(self, traced: fx.GraphModule, eager: fx.GraphModule) -> None:
        self.eager = eager
        module = rewrites.copied(traced)
        inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
        self.tensors = [i for i, node in enumerate(inputs) if _is_on_device(node)]
        self.state = [i for i in self.tensors if compiler.is_module_state(inputs[i])]
        self.trained = [i for i in self.tensors if example(inputs[i]).requires_grad]
        self.gpu = _gpu_of([example(inputs[i]) for i in self.tensors])
        _check_operations(traced, self.gpu.device)

        outputs = rewrites.results_of(module)
        self._is_number = list(map(_is_host_arithmetic, outputs))
        self._numbers = rewrites.only(traced, self._is_number) if any(self._is_number) else None
        outputs = [node for node, is_number in zip(outputs, self._is_number, strict=True) if not is_number]
        self.widened = list(map(_is_last_cast, outputs))
        _return_only(module, [n.args[0] if late else n for n, late in zip(outputs, self.widened, strict=True)])
        module.recompile()
        self.on_device = module

        # Dynamo's guards fix the layout of the other inputs, and a number that only feeds a counter can't matter.
        self.varying = [i for i in self.tensors if _has_free_size(example(inputs[i]))]
        self.scalars = [i for i in sorted({*range(len(inputs))} - {*self.tensors}) if inputs[i].users]
        self.size = sum(node.op.startswith("call") for node in nodes_of(module))
        self.checkpoints = any(map(rewrites.is_checkpoint, nodes_of(traced)))
        dtypes = {getattr(example(node), "dtype", None) for node in module.graph.nodes}
        #: The coarsest rounding in it. A GPU may round float32 products as it does float16.
        self.precision = torch.finfo(torch.bfloat16 if torch.bfloat16 in dtypes else torch.float16).eps

    def shape_of(self, args: Sequence[Any]) -> Hashable:
        """What a capture bakes in, apart from addresses."""
        sizes = [(args[i].shape, args[i].stride()) for i in self.varying]
        return (*sizes, *[args[i].item() if isinstance(args[i], Tensor) else args[i] for i in self.scalars])

    def addresses_of(self, args: Sequence[Any]) -> Hashable:
        return tuple(map(Tensor.data_ptr, map(args.__getitem__, self.state)))

    def all_outputs(self, tensors: Sequence[Tensor], args: Sequence[Any]) -> Sequence[Any]:
        """The outputs of `eager`, given the tensors among them."""
        if self._numbers is None:
            return tensors
        sources = iter(tensors), iter(self._numbers(*args))
        return tuple(next(sources[is_number]) for is_number in self._is_number)

    def tensors_among(self, outputs: Sequence[Any]) -> list[Tensor]:
        return [output for output, is_number in zip(outputs, self._is_number, strict=True) if not is_number]

    def fingerprint(self, args: Sequence[Any]) -> str:
        """The same in every process that runs this code on such inputs, with this GPU and this torch."""
        layouts = [(args[i].shape, args[i].dtype, args[i].requires_grad) for i in self.tensors]
        kind = self.gpu.device.type
        modes = torch.is_grad_enabled(), torch.is_autocast_enabled(kind), torch.backends.cudnn.benchmark
        facts = self.on_device.code, layouts, modes, self.gpu.name, torch.__version__
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def nodes_of(module: fx.GraphModule) -> Iterator[fx.Node]:
    """With those inside checkpoints and custom functions."""
    return (node for part in module.modules() if isinstance(part, fx.GraphModule) for node in part.graph.nodes)


def _is_on_device(placeholder: fx.Node) -> bool:
    """Dynamo passes a Python number that changes as an int, or as a CPU tensor with no dimensions."""
    value = example(placeholder)
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool | int | float):
        return False
    if not isinstance(value, Tensor):
        raise Unfit("it computes with an object that is not a tensor")
    return not value.is_cpu or value.dim() > 0 or value.requires_grad or compiler.is_module_state(placeholder)


def _gpu_of(tensors: list[Tensor]) -> gpu.Gpu:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise Unfit(f"it reads tensors on several devices ({', '.join(sorted(map(str, devices)))})")
    if not devices or (found := gpu.of(*devices)) is None:
        raise Unfit("it does not compute on a GPU")
    return found


def _check_operations(module: fx.GraphModule, device: torch.device) -> None:
    for node in nodes_of(module):
        home = f"{getattr(node.target, '__module__', '')}.{node.target}"
        if node.op == "call_function" and ("c10d" in home or "torch.distributed" in home):
            raise Unfit("it communicates between processes")
        result, source = example(node), example(next(iter(node.args), None))
        moves = isinstance(result, Tensor) and isinstance(source, Tensor) and result.device != source.device
        if moves and source.device == device:
            raise Unfit(f"it moves a tensor to {result.device}")


def _is_host_arithmetic(node: Any) -> bool:
    """Whether this output is a Python number that follows from the inputs' values or sizes alone."""
    if not isinstance(node, fx.Node):
        return True
    if isinstance(example(node), Tensor) and not compiler.is_scalar_wrapper(node):
        return False
    return all(source.op == "placeholder" or _is_host_arithmetic(source) for source in node.all_input_nodes)


def _is_last_cast(node: fx.Node) -> bool:
    if node.op != "call_method" or node.kwargs or len(node.users) > 1:
        return False
    is_cast = (node.target, node.args[1:]) in (("to", (torch.float32,)), ("float", ()))
    return is_cast and getattr(example(node.args[0]), "dtype", None) in HALVES


def _return_only(module: fx.GraphModule, outputs: list[Any]) -> None:
    """Drop the other outputs, with the nodes that served only them. Those are casts and arithmetic, and pure."""
    last = rewrites.output_of(module)
    unused, last.args = {*last.all_input_nodes}, (tuple(outputs),)
    for node in reversed(module.graph.nodes):
        if node in unused and not node.users and node.op != "placeholder":
            unused |= {source for source in node.all_input_nodes if _is_host_arithmetic(source)}
            module.graph.erase_node(node)


def _has_free_size(tensor: Tensor) -> bool:
    return not all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))
