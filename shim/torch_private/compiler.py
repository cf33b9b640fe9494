"""Dynamo's settings and its marks on a traced graph, and Inductor without Dynamo."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import torch._dynamo
import torch._functorch.config
from torch import fx

CHECKPOINT = "tag_activation_checkpoint"  #: the name of the node that stands for `torch.utils.checkpoint`


def _known(config: Any, **settings: Any) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if hasattr(config, name)}


_TRACING = _known(
    torch._dynamo.config,
    skip_nnmodule_hook_guards=False,  # or a hook that is added later would never run
    allow_unspec_int_on_nn_module=True,  # or a counter would need a trace for each value
    trace_numpy=False,  # or numpy's random numbers would come from torch's generator
    optimize_ddp=False,  # it hands a back end pieces whose inputs are not real
    suppress_errors=True,  # what Dynamo can't trace runs eagerly, and raises there if it is wrong
    cache_size_limit=256,
)


def tracing_settings() -> contextlib.AbstractContextManager[Any]:
    return torch._dynamo.config.patch(_TRACING)


@contextlib.contextmanager
def real_random() -> Iterator[None]:
    """A block in which a trace stops at each use of Python's `random`. Dynamo would repeat or reorder some draws."""
    from torch._dynamo.variables import RandomVariable, UserDefinedObjectVariable

    with (
        mock.patch.object(RandomVariable, "is_supported_random_obj", staticmethod(lambda _: False)),
        mock.patch.object(UserDefinedObjectVariable, "_supported_random_functions", staticmethod(set)),
    ):
        yield


def without_new_traces(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` with the traces that it has so far. Where none fits it runs eagerly."""
    return torch._dynamo.run(function)


def leave_size_free(tensor: torch.Tensor, dim: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, dim)


def on_tracing(began: Callable[..., None], ended: Callable[..., None]) -> None:
    handler = torch._dynamo.callback_handler
    if began not in handler.start_callbacks:
        handler.register_start_callback(began)
        handler.register_end_callback(ended)


def misreads(node: fx.Node) -> bool:
    """Dynamo takes the size in `torch.FloatTensor(x.size())` for the tensor's values."""
    is_constructor = node.target is torch.Tensor or isinstance(node.target, type(torch.FloatTensor))
    return is_constructor and any(isinstance(arg, tuple) or isinstance(example(arg), tuple) for arg in node.args)


def is_module_state(placeholder: fx.Node) -> bool:
    """Whether this input of a traced graph is a parameter or a buffer."""
    return bool(placeholder.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))


def example(node: Any) -> Any:
    """A stand-in for the node's value, with its type, device, dtype and strides."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def is_scalar_wrapper(node: fx.Node) -> bool:
    """Whether the node only puts a Python number into a tensor, which is how a float leaves a graph."""
    return node.target is torch.scalar_tensor and example(node).is_cpu


def retaining() -> contextlib.AbstractContextManager[Any]:
    """A block in which code that was compiled with `retains` accepts `retain_graph`."""
    return torch._functorch.config.patch(_known(torch._functorch.config, donated_buffer=False))


def inductor(module: fx.GraphModule, args: Sequence[Any], retains: bool) -> Callable[..., Any]:
    """`module` compiled for these very shapes. Its random operations stay eager's, and draw the same numbers.

    The module is used up. Unless it `retains`, its backward pass may write over the activations.
    """
    from torch._inductor.compile_fx import compile_fx
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    for node in module.graph.nodes:
        node.meta = {}  # Dynamo's notes belong to its own trace
    autograd = _known(torch._functorch.config, donated_buffer=not retains, force_non_lazy_backward_lowering=True)
    context = torch._guards.TracingContext(FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True))
    static = {"ignore_shape_env": True} if "ignore_shape_env" in compile_fx.__code__.co_varnames else {}
    with torch._guards.tracing(context), torch._functorch.config.patch(autograd):
        return compile_fx(module, list(args), config_patches={"fallback_random": True}, **static)  # type: ignore[arg-type, return-value]
