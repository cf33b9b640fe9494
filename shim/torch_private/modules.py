"""A module's own tables of tensors and hooks, its batch-norm base class, and how DataParallel replicates it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

#: The method that DataParallel calls on each module for a shallow copy of it.
REPLICATE = "_replicate_for_data_parallel"


def parameters(module: nn.Module) -> list[tuple[str, Any]]:
    """The module's own parameters under every name. Several times quicker than `named_parameters(recurse=False)`."""
    return [(name, tensor) for name, tensor in module._parameters.items() if tensor is not None]


def buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, tensor in module._buffers.items() if tensor is not None]


def set_buffer(module: nn.Module, name: str, tensor: Tensor) -> None:
    module._buffers[name] = tensor


def compiled_part(module: nn.Module) -> nn.Module | None:
    """The module inside, if this one came from `torch.compile`."""
    return module._modules.get("_orig_mod") if type(module).__name__ == "OptimizedModule" else None


def is_batch_norm(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):  # only the name of its class is left
        return "BatchNorm" in getattr(module, "original_name", "")
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def add_checkpoint_hooks(module: nn.Module, saved: Callable[..., None], loading: Callable[..., None]) -> None:
    """Register a state-dict post-hook and a load pre-hook. Scripted modules refuse the public methods."""
    nn.Module._register_state_dict_hook(module, saved)
    nn.Module._register_load_state_dict_pre_hook(module, loading, with_module=True)


def has_state_dict_hook(module: nn.Module, hook: Callable[..., None]) -> bool:
    return hook in module._state_dict_hooks.values()
