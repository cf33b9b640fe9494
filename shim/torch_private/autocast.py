"""The dispatcher's autocast keys and the autograd engine's entry."""

from __future__ import annotations

import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, TypeVar

import torch

from shim.torch_private import versions

Kernel = Callable[..., Any]
Function = TypeVar("Function", bound=Callable[..., Any])

#: Every binding of the function through which `backward` and `grad` start the engine.
ENGINE_ENTRIES = ((torch.autograd, "_engine_run_backward"), (torch.autograd.graph, "_engine_run_backward"))

#: The base class of a custom function's `ctx`: built at each forward, and called through these methods in backward.
FUNCTION_NODE = torch.autograd.function.BackwardCFunction
NODE_ENTRIES = tuple(name for name in ("apply", "apply_boxed") if name in vars(FUNCTION_NODE))

#: Where DataParallel looks up the function that starts its threads.
THREAD_ENTRY = (sys.modules["torch.nn.parallel.data_parallel"], "parallel_apply")

#: The function that is the whole life of a DataLoader's worker process.
WORKER_ENTRY = (sys.modules["torch.utils.data._utils.worker"], "_worker_loop")

#: The methods through which a module's call finds the backward hooks to set up.
MODULE_HOOK_LISTS = ("_get_backward_hooks", "_get_backward_pre_hooks")

#: A block with no casts on any device. It costs far less than `torch.autocast(enabled=False)`.
without_casts: Callable[[], AbstractContextManager[object]] = torch._C._DisableAutocast


def uncompiled(fn: Function) -> Function:
    """Keep `torch.compile` from starting a graph in `fn` or below it. A graph begun above may still trace it.

    Unlike `torch.compiler.disable` this costs nothing per call, and does not import the compiler.
    """
    return versions.skip_when_compiling(fn)


def untraced(fn: Function) -> Function:
    """Like `uncompiled`, and a graph begun above ends at the call. For code that reads addresses and versions."""
    fn = uncompiled(fn)
    fn._torchdynamo_disable = True  # type: ignore[attr-defined]
    return fn


class UntracedEnds(AbstractContextManager[Any]):
    """A block whose entry and exit are `untraced`. What lies between them is not."""

    def __init__(self, block: AbstractContextManager[Any]) -> None:
        self._block = block

    @untraced
    def __enter__(self) -> Any:
        return self._block.__enter__()

    @untraced
    def __exit__(self, *failure: Any) -> bool | None:
        return self._block.__exit__(*failure)


def below_compiled_code() -> bool:
    """Whether a caller, however far up, is one of Dynamo's wrappers. Its own switch is off inside `uncompiled` code."""
    wrappers = getattr(sys.modules.get("torch._dynamo.eval_frame"), "__dict__", None)
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals is not wrappers:
        frame = frame.f_back
    return frame is not None


def forget_arguments(fn: Callable[..., Any]) -> None:
    """`torch.compile` remembers which arguments a function takes, and would not notice that its code has changed."""
    getattr(sys.modules.get("torch._dynamo.variables.functions"), "_spec_cache", {}).pop(fn, None)


@versions.constant_when_compiling
def inside_transform() -> bool:
    """Whether `vmap`, `grad` or another of `torch.func`'s transforms is running."""
    return torch._C._are_functorch_transforms_active()


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The tables of Python hooks that autograd calls for this tensor."""
    return [hooks for hooks in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if hooks]


def _key(device: str) -> str:
    return "Autocast" + torch._C._dispatch_key_for_device(device)


def operator_names(pattern: str) -> set[str]:
    """The names of this torch's aten operators that match a regular expression."""
    matches = map(re.compile(rf"aten::({pattern})(\.|$)").match, torch._C._dispatch_get_all_op_names())
    return {match[1] for match in matches if match}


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
            library.impl(op, kernel, _key(device), **versions.OVERRIDE)
    return library._destroy


def call_plainly(device: str, op: Any, args: Any, kwargs: Any) -> Any:
    """Go on from a rule to the operator. Tensor subclasses and function modes have seen this call already."""
    torch.set_autocast_enabled(device, False)
    try:
        with torch._C.DisableTorchFunction():
            return op(*args, **kwargs)
    finally:
        torch.set_autocast_enabled(device, True)


def shared_storage(tensors: list[torch.Tensor]) -> torch.UntypedStorage | None:
    """The one storage that all these tensors view, if there is one. Tensors under `vmap` or `grad` have none."""
    if any(torch._C._functorch.is_functorch_wrapped_tensor(tensor) for tensor in tensors):
        return None
    storage = tensors[0].untyped_storage()
    return storage if all(tensor.untyped_storage() is storage for tensor in tensors) else None
