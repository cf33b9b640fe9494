"""Changes to a traced graph that leave its results as they are."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, fx, nn

from shim.graphs import gpu
from shim.torch_private import compiler
from shim.torch_private.compiler import example

_CONVOLUTIONS = (torch.conv2d, torch.conv_transpose2d)
#: Parts of the names of operations that fail on another layout, or would draw their random numbers in another order.
_LAYOUT_MATTERS = ("view", "strided", "dropout", "rand", "bernoulli", "rrelu")
#: Operations that can bring data from the host, and the place of that data among their arguments.
_UPLOADS = {torch.tensor: 0, torch.as_tensor: 0, torch.asarray: 0, "new_tensor": 1, "to": 0, "cuda": 0, "type_as": 0}


def copied(module: fx.GraphModule) -> fx.GraphModule:
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    return fx.GraphModule(module, graph)


def output_of(module: fx.GraphModule) -> fx.Node:
    return next(iter(reversed(module.graph.nodes)))


def results_of(module: fx.GraphModule) -> list[Any]:
    results: Any = output_of(module).args[0]
    return list(results)


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def substitute(node: fx.Node, function: Callable[..., Any], operands: Sequence[Any], *options: Any) -> None:
    """Put the operations of `function(operands, *options)` in the node's place. Inductor caches only plain ones."""
    tracer = fx.proxy.GraphAppendingTracer(node.graph)
    with node.graph.inserting_before(node):
        result = function([fx.Proxy(operand, tracer) for operand in operands], *options).node
    result.meta = node.meta
    node.replace_all_uses_with(result)
    node.graph.erase_node(node)


def only(module: fx.GraphModule, chosen: Sequence[bool]) -> fx.GraphModule:
    """A module with the same inputs, which computes the chosen outputs and does nothing else."""
    graph, nodes = fx.Graph(), module.graph.nodes
    copies = {node: graph.placeholder(node.name) for node in nodes if node.op == "placeholder"}

    def copy(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy)
        return copies[node]

    outputs = [output for output, keep in zip(results_of(module), chosen, strict=True) if keep]
    graph.output(fx.map_arg(tuple(outputs), copy))
    return fx.GraphModule(module, graph)


def is_checkpoint(node: fx.Node) -> bool:
    return getattr(node.target, "__name__", None) == compiler.CHECKPOINT


def _checkpoint(body: Callable[..., Any], *args: Any, use_reentrant: bool | None = None, **options: Any) -> Any:
    """The reentrant kind does not work under `autograd.grad`. It differs in running all of `body` again."""
    # Dynamo has added the buffers to `args`, and torch would refuse arguments that change. It needs only their devices.
    devices = [arg.new_empty(0) for arg in args if isinstance(arg, Tensor)][:1]
    with torch.utils.checkpoint.set_checkpoint_early_stop(use_reentrant is False):
        return torch.utils.checkpoint.checkpoint(lambda *_: body(*args), *devices, use_reentrant=False, **options)


def _without_gradients(body: Callable[..., Any], *args: Any, **_: Any) -> Any:
    with torch.no_grad():
        return body(*args)


def with_real_checkpoints(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo only marks a checkpoint for the compiler. Run as it stands, the graph would keep every activation."""
    if not any(map(is_checkpoint, module.graph.nodes)):
        return module
    module = copied(module)
    for node in filter(is_checkpoint, module.graph.nodes):
        body, *operands = node.args
        setattr(module, body.target, with_real_checkpoints(getattr(module, body.target)))
        # The reentrant kind gives no gradients at all unless an argument needs one. Dynamo has added the weights.
        arguments = [o for o in operands if isinstance(example(o), Tensor) and not compiler.is_module_state(o)]
        is_cut = node.kwargs.get("use_reentrant") is not False and not any(example(a).requires_grad for a in arguments)
        node.target = _without_gradients if is_cut else _checkpoint
    module.recompile()
    return module


class Upload(nn.Module):
    """Data from the host, which a capture can't fetch. It gets a copy of what the run before it fetched."""

    def __init__(self, node: fx.Node) -> None:
        super().__init__()
        self.fetch: Any = getattr(Tensor, node.target) if isinstance(node.target, str) else node.target

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        if not gpu.is_capturing():
            self.fetched = self.fetch(*args, **kwargs)
        return self.fetched.clone()


def uploads_of(function: Callable[..., Any]) -> list[Tensor]:
    """What a capture of `function` that was just made goes on reading."""
    parts = function.children() if isinstance(function, nn.Module) else ()
    return [part.fetched for part in parts if isinstance(part, Upload)]


def with_kept_uploads(module: fx.GraphModule) -> fx.GraphModule:
    module = copied(module)
    for node in list(module.graph.nodes):
        if node.target in (operator.getitem, operator.setitem) and _is_on_gpu(node.args[0]):
            _upload_indices(module, node)
        elif _is_on_gpu(node) and (place := _UPLOADS.get(node.target)) is not None and node.op != "placeholder":
            sources: list[fx.Node] = []
            fx.map_arg(node.args[place] if len(node.args) > place else node.kwargs, sources.append)
            if not any(map(_is_on_gpu, sources)) and not example(node).requires_grad:
                _keep(module, node)
    module.recompile()
    return module


def _is_on_gpu(node: Any) -> bool:
    return isinstance(example(node), Tensor) and not example(node).is_cpu


def _keep(module: fx.GraphModule, node: fx.Node) -> fx.Node:
    name = f"upload_{node.name}"
    module.add_submodule(name, Upload(node))
    node.op, node.target = "call_module", name
    return node


def _upload_indices(module: fx.GraphModule, node: fx.Node) -> None:
    def upload(index: Any) -> Any:
        is_list = isinstance(index, list) and index and all(type(item) is int for item in index)
        value = example(index)
        if not is_list and not (isinstance(value, Tensor) and value.is_cpu and value.dim()):
            return index
        with module.graph.inserting_before(node):
            options = {"device": example(node.args[0]).device}
            return _keep(module, module.graph.call_function(torch.as_tensor, (index,), options))

    index = node.args[1]
    node.update_arg(1, tuple(map(upload, index)) if isinstance(index, tuple) else upload(index))


def has_convolutions(module: fx.GraphModule) -> bool:
    return any(node.target in _CONVOLUTIONS for node in module.graph.nodes)


def channels_last(module: fx.GraphModule) -> fx.GraphModule:
    """Convolutions get channels-last operands, and what follows inherits that layout until the layout matters."""
    module = copied(module)
    for node in list(module.graph.nodes):
        name = name_of(node)
        if node.target in _CONVOLUTIONS:
            _convert(node, node.args[:2], torch.channels_last)
        elif node.op == "output" or (node.op.startswith("call") and any(part in name for part in _LAYOUT_MATTERS)):
            operands = node.all_input_nodes if node.op == "output" else node.args[:1]
            _convert(node, [operand for operand in operands if _was_contiguous(operand)], torch.contiguous_format)
    module.recompile()
    return module


def _memory_order(node: Any) -> list[int]:
    """Its dimensions from the outermost. Comparing free sizes themselves would add to Dynamo's guards."""
    strides = [int(getattr(getattr(stride, "node", None), "hint", stride)) for stride in example(node).stride()]
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])


def _was_contiguous(node: Any) -> bool:
    return _is_image(node) and _memory_order(node) == [0, 1, 2, 3]


def _is_image(node: Any) -> bool:
    return isinstance(example(node), Tensor) and example(node).dim() == 4


def _convert(user: fx.Node, operands: Sequence[Any], layout: torch.memory_format) -> None:
    for operand in filter(_is_image, operands):
        with user.graph.inserting_before(user):
            converted = user.graph.call_method("contiguous", (operand,), {"memory_format": layout})
        user.replace_input_with(operand, converted)


def with_flat_dropout(module: fx.GraphModule) -> fx.GraphModule:
    """A mask is drawn in the order of memory. A flat tensor has one layout, whatever a compiler would prefer."""
    module = copied(module)
    for node in [node for node in module.graph.nodes if node.target is F.dropout and node.args]:
        is_in_place = node.kwargs.get("inplace", node.args[3:] == (True,))
        if isinstance(rate := dropout_rate(*node.args, **node.kwargs), float) and rate and not is_in_place:
            substitute(node, _flat_dropout, node.args[:1], rate, _memory_order(node.args[0]))
    module.recompile()
    return module


def dropout_rate(input: Any, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return p if training else 0.0


def _flat_dropout(operands: list[Any], rate: float, order: list[int]) -> Any:
    x = operands[0].permute(order)
    return F.dropout(x.flatten(), rate).view_as(x).permute([order.index(dim) for dim in range(len(order))])


def specialized(module: fx.GraphModule, numbers: Mapping[int, Any], unused: Sequence[int]) -> fx.GraphModule:
    """With the inputs at these places written in as constants and taken out, and the `unused` outputs detached."""
    module = copied(module)
    inputs = [node for node in module.graph.nodes if node.op == "placeholder"]
    for place, number in numbers.items():
        for reader in [user for user in inputs[place].users if user.target == "item"]:
            _replace(reader, number.item())
        _replace(inputs[place], number)
    last = output_of(module)
    with module.graph.inserting_before(last):
        outputs = enumerate(results_of(module))
        last.args = (tuple(module.graph.call_method("detach", (n,)) if i in unused else n for i, n in outputs),)
    module.recompile()
    return module


def _replace(node: fx.Node, constant: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda arg: constant if arg is node else arg)
    node.graph.erase_node(node)
