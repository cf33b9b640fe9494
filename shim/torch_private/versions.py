"""Every fallback for an older torch. Each gives what the newest torch does, and goes when `OLDEST` passes it."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from itertools import filterfalse
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from shim.torch_private import RELEASE

Function = TypeVar("Function", bound=Callable[..., Any])

#: Older autocast caches a weight that it cast under `no_grad`, and that weight then gets no gradient.
AUTOCAST_CACHE_IS_SAFE = RELEASE >= (2, 11)

#: Older Dynamo rebuilds other containers than plain tuples, lists and dicts wrongly, and says nothing.
COMPILER_REBUILDS_CONTAINERS = RELEASE >= (2, 8)

#: DLPack's table of C functions that read a tensor. Without it, the extension calls the tensor's methods.
EXCHANGE_API = getattr(Tensor, "__dlpack_c_exchange_api__", None)

#: For `Library.impl`, to replace a rule that other Python code has registered.
OVERRIDE = (
    {"allow_override": True} if "allow_override" in inspect.signature(torch.library.Library.impl).parameters else {}
)


def increment_versions(tensors: Sequence[Tensor]) -> None:
    """Let autograd notice that these tensors were written to."""
    if RELEASE >= (2, 5):
        torch.autograd.graph.increment_version(tensors)
    else:  # one at a time, and only those that have a counter. `map` runs no Python for each.
        list(map(torch._C._increment_version, filterfalse(Tensor.is_inference, tensors)))  # type: ignore[arg-type]


def broadcast_from_first(tensor: Tensor, group: dist.ProcessGroup | None) -> None:
    """Broadcast from the group's first rank. Only later versions take `group_src`."""
    dist.broadcast(tensor, 0 if group is None else dist.get_global_rank(group, 0), group)


def decouples_decay(optimizer: torch.optim.Optimizer, group: dict[str, Any]) -> bool:
    """Whether a group of torch's Adam or AdamW decays as AdamW does. Older versions go by the class alone."""
    if "decoupled_weight_decay" in optimizer.defaults:
        return group["decoupled_weight_decay"]
    return isinstance(optimizer, torch.optim.AdamW)


def casting_loaded_state() -> contextlib.AbstractContextManager[object]:
    """Within this, an optimizer loads its state in its parameters' dtypes. Later versions warn unless they are told."""
    choose = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return choose(False) if choose else contextlib.nullcontext()


def accelerator_type() -> str | None:
    """The type of the accelerator that torch can use here, if there is one."""
    if RELEASE >= (2, 7):
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        return accelerator.type if accelerator else None
    backends = {"cuda": torch.cuda, "xpu": torch.xpu, "mps": torch.backends.mps}
    return next((name for name, backend in backends.items() if backend.is_available()), None)


def unwrapped(tensor: Tensor) -> Tensor:
    """`torch.func.debug_unwrap`: the values behind a tensor of `vmap` or `grad`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def skip_when_compiling(function: Function) -> Function:
    """Have Dynamo start no graph in this function, or in any that it calls."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "_FrameAction"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    @functools.wraps(function)
    def unwatched(*args: Any, **kwargs: Any) -> Any:  # older versions can skip one frame only
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        watcher = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(watcher)

    frames.skip_code(unwatched.__code__)  # type: ignore[attr-defined]
    frames.skip_code(torch.compiler.is_dynamo_compiling.__code__)
    return cast(Function, unwatched)


def constant_when_compiling(function: Function) -> Function:
    """Have older Dynamo call a query of torch's state while it traces, since it can't record one."""
    if RELEASE < (2, 11):
        vars(function)["_dynamo_marked_constant"] = True
    return function


def keep_when_compiled(wrapper: Function) -> Function:
    """Call after `functools.wraps`, which copies a mark by which older `torch.compile` would drop the wrapper."""
    vars(wrapper).pop("_torchdynamo_orig_callable", None)
    return wrapper


def under_scheduler(step: Any) -> Callable[..., Any] | None:
    """The function that a scheduler has wrapped to count its calls, if `step` is such a wrapper."""
    if not hasattr(step, "_wrapped_by_lr_sched"):
        return None
    return getattr(step, "__wrapped__", None) or inspect.getclosurevars(step).nonlocals.get("func")


def _packed_lstm(input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """`torch.lstm` by way of its form for packed sequences, which never goes to oneDNN."""
    *shared, batch_first = args
    steps = input.transpose(0, 1) if batch_first else input
    batch_sizes = torch.full((len(steps),), steps.size(1), device="cpu")
    output, *state = torch.lstm(steps.flatten(0, 1), batch_sizes, *shared)
    output = output.unflatten(0, steps.shape[:2])
    return output.transpose(0, 1) if batch_first else output, *state


def runnable(op: Any, device: str, half: torch.dtype) -> Any:
    """An operator, or its equal. Older versions give oneDNN a bfloat16 LSTM even on a CPU where it has none."""
    if (op, device, half) == (torch.ops.aten.lstm.input, "cpu", torch.bfloat16):
        x, weight = (torch.zeros(shape, dtype=half, device=device) for shape in ((1, 1, 1), (4, 1)))
        try:
            op(x, [x, x], [weight, weight], False, 1, 0.0, False, False, False)
        except RuntimeError:
            return _packed_lstm
    return op


def _widened_rms_norm(input: Tensor, shape: list[int], weight: Tensor | None, eps: float) -> Tensor:
    wide = torch.promote_types(input.dtype, torch.float32)
    return F.rms_norm(input.to(wide), shape, None if weight is None else weight.to(wide), eps).to(input.dtype)


#: `F.rms_norm` with float32 arithmetic. Older versions square in half, which overflows from 256 on.
rms_norm: Callable[..., Tensor] = F.rms_norm if RELEASE >= (2, 9) else _widened_rms_norm
