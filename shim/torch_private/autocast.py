"""The dispatcher's autocast keys, the autograd engine's entry, and TorchScript's table of built-in functions."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.jit._builtins

Kernel = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., Any])

#: Every binding of the function through which `backward` and `grad` start the engine.
ENGINE_ENTRIES = ((torch.autograd, "_engine_run_backward"), (torch.autograd.graph, "_engine_run_backward"))

#: The base class of a custom function's `ctx`: built at each forward, and called through these methods in backward.
FUNCTION_NODE = torch.autograd.function.BackwardCFunction
NODE_ENTRIES = tuple(name for name in ("apply", "apply_boxed") if name in vars(FUNCTION_NODE))

#: Where DataParallel looks up the function that starts its threads.
THREAD_ENTRY = (sys.modules["torch.nn.parallel.data_parallel"], "parallel_apply")


def uncompiled(fn: Function) -> Function:
    """Keep `torch.compile` from starting a graph in `fn` or below it. A graph begun above may still trace it.

    Unlike `torch.compiler.disable` this costs nothing per call, and does not import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(fn.__code__, frames._FrameExecStrategy(skip, skip))
    return fn


def forget_arguments(fn: Callable[..., Any]) -> None:
    """`torch.compile` remembers which arguments a function takes, and would not notice that its code has changed."""
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(fn, None)


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _key(device: str) -> str:
    return "Autocast" + torch._C._dispatch_key_for_device(device)


def operators(name: str) -> Iterator[Any]:
    """The overloads of an aten operator that the dispatcher runs, without those for `out=` and named dimensions."""
    packet = getattr(torch.ops.aten, name)
    for overload in packet.overloads():
        op = getattr(packet, overload)
        special = "name" in overload.lower() or any(arg.is_out for arg in op._schema.arguments)
        if torch._C._dispatch_has_kernel(op.name()) and not special:
            yield op


def has_rule(op: Any, device: str) -> bool:
    """Whether autocast already does something for this overload on this device type."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _key(device))


def register(device: str, kernels: Mapping[Any, Kernel]) -> Callable[[], None]:
    """Make `kernels` the autocast rules of their overloads. Returns the call that takes them out again."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, kernel in kernels.items():
            library.impl(op, kernel, _key(device), allow_override=True)
    return library._destroy


def call_plainly(device: str, op: Any, args: Any, kwargs: Any) -> Any:
    """Go on from a rule to the operator. Tensor subclasses and function modes have seen this call already."""
    torch.set_autocast_enabled(device, False)
    try:
        with torch._C.DisableTorchFunction():
            return op(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(device, True)


def script_as(wrapper: Any, original: Any) -> Callable[[], object]:
    """Have TorchScript compile calls of `wrapper` as calls of `original`. Returns the call that undoes this."""
    table = torch.jit._builtins._get_builtin_table()
    if id(original) in table:
        table[id(wrapper)] = table[id(original)]
    else:
        wrapper.__prepare_scriptable__ = lambda: original
    return lambda: table.pop(id(wrapper), None)


def shared_storage(tensors: list[torch.Tensor]) -> torch.UntypedStorage | None:
    """The one storage that all these tensors view, if there is one. Tensors under `vmap` or `grad` have none."""
    if any(torch._C._functorch.is_functorch_wrapped_tensor(tensor) for tensor in tensors):
        return None
    storage = tensors[0].untyped_storage()
    return storage if all(tensor.untyped_storage() is storage for tensor in tensors) else None
