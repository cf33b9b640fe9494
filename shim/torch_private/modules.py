"""A module's own tables of tensors and hooks, its batch-norm base class, and how DataParallel replicates it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

#: The method that DataParallel calls on each module for a shallow copy of it.
REPLICATE = "_replicate_for_data_parallel"
#: The method through which `to`, `cuda`, `half` and the like change every tensor of a module.
CONVERT = "_apply"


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


def remove_checkpoint_hooks(module: nn.Module, saved: Callable[..., None], loading: Callable[..., None]) -> None:
    for hooks, unwanted in ((module._state_dict_hooks, saved), (module._load_state_dict_pre_hooks, loading)):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) is unwanted]:
            del hooks[key]


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The module's own submodules under every name."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def floats(module: nn.Module) -> list[tuple[str, Tensor]]:
    """The module's own floating parameters and buffers."""
    items = (*module._parameters.items(), *module._buffers.items())
    return [(name, tensor) for name, tensor in items if tensor is not None and tensor.is_floating_point()]


def has_running_statistics(module: nn.Module) -> bool:
    """Whether this is a batch or instance norm, whose kernel may write to its buffers."""
    return isinstance(module, nn.modules.batchnorm._NormBase)


def forward_hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_hooks
