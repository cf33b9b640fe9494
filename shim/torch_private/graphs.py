"""What capturing and replaying need from the autograd engine and from CUDA's allocator."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, nn


def backward_keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def apply(function: Any, *args: Any) -> Any:
    """`function.apply` without its search of every argument for the wrappers of torch.func."""
    return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]


def backward_id() -> int:
    return torch._C._current_graph_task_id()


def backward_names_inputs() -> bool:
    """Whether the running backward pass came from `autograd.grad`, or was given `inputs`."""
    return not torch.autograd._is_checkpoint_valid()


def is_watched(tensor: Tensor) -> bool:
    """Whether someone has asked to see this tensor's gradient."""
    return tensor.retains_grad or bool(tensor._backward_hooks)


def version(tensor: Tensor) -> int:
    return tensor._version


def is_intercepted() -> bool:
    """Whether something must see each operation or saved tensor: checkpointing, a transform, a mode or a tracer."""
    return bool(
        torch._C._current_graph_task_id() != -1
        or torch._C._len_torch_dispatch_stack()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._get_tracing_state()
        or (_saved_tensor_hooks is not None and _saved_tensor_hooks(False) is not None)
    )


_saved_tensor_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)


def hook_tables(layers: list[nn.Module]) -> list[dict[int, Any]]:
    """The live tables of the hooks that see activations or gradients of these layers, global ones included."""
    everywhere = torch.nn.modules.module
    tables = [everywhere._global_forward_pre_hooks, everywhere._global_forward_hooks]
    tables += [everywhere._global_backward_pre_hooks, everywhere._global_backward_hooks]
    for module in layers:
        tables += [module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]
    return tables


def state_tables(module: nn.Module) -> list[dict[str, Any]]:
    """The live tables of a module's own attributes, parameters and buffers. A scripted module keeps some in C++."""
    return [table for table in (vars(module), module._parameters, module._buffers) if isinstance(table, dict)]


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def clone_all(tensors: list[Tensor]) -> list[Tensor]:
    """Few kernel launches if all are dense and of one dtype."""
    return list(torch._foreach_mul(tensors, 1))


def borrow(tensor: Tensor) -> Tensor:
    """A tensor on the same memory that does not own it, so that the allocator may hand that memory out again."""
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), tensor.device, owner.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def drop_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()


def stream_id(device: torch.device) -> int:
    return torch._C._cuda_getCurrentRawStream(device.index)


def stop_allocating_to(pool: Any, device: torch.device) -> None:
    """What a capture that failed may have left undone."""
    end = getattr(torch._C, "_cuda_endAllocateToPool", None) or torch._C._cuda_endAllocateCurrentStreamToPool  # type: ignore[attr-defined]
    with contextlib.suppress(RuntimeError):
        end(device.index, pool)
