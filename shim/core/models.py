"""Preparing a model for a policy, in place: its weights' dtype, its `forward` and its checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import fields

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from shim.core import checkpoints, forward
from shim.core.forward import Settings
from shim.core.policy import HALVES, OptionError, Policy
from shim.torch_private import modules as private


def _settings(policy: Policy) -> Settings:
    dtype = policy.model_dtype or None
    return Settings(
        dtype=dtype,
        keep_batchnorm=bool(policy.keep_batchnorm) and dtype not in (None, torch.float32),
        half=policy.half if policy.casts else None,
        output_dtype=policy.output_dtype or (torch.float32 if dtype else None),
    )


def _unwrap(model: nn.Module) -> nn.Module:
    """The module that does the work, so that wrapping before and after `prepare` come to the same."""
    inner = model.module if isinstance(model, DataParallel | DistributedDataParallel) else private.compiled_part(model)
    return model if inner is None else _unwrap(inner)


def _floats(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return (item for item in private.parameters(module) + private.buffers(module) if item[1].is_floating_point())


def _dtype_for(module: nn.Module, name: str, settings: Settings) -> torch.dtype | None:
    """A batch norm that is not affine may have parameters of its own, which it applies to its half output."""
    kept = settings.keep_batchnorm and private.is_batch_norm(module)
    if kept and (getattr(module, "affine", True) or name in ("running_mean", "running_var", "weight", "bias")):
        return torch.float32
    return settings.dtype


def device_types(model: nn.Module) -> set[str]:
    """Where the model computes: the device types of its parameters, or of its buffers if it has none."""
    devices = {parameter.device for module in model.modules() for _, parameter in private.parameters(module)}
    return {device.type for device in devices or {buffer.device for buffer in model.buffers()}}


def check(model: nn.Module, policy: Policy, refuse: Callable[[str], None], allow_half: bool) -> None:
    """Raise, or call `refuse`, if `model` should not be prepared for `policy`. Changes nothing."""
    settings = _settings(policy)
    foreign = None
    for path, module in model.named_modules():
        earlier = forward.settings_of(module)
        if earlier is not None and earlier != settings:
            _check_again(path, earlier, settings, is_part=module is not _unwrap(model))
        if isinstance(module, DistributedDataParallel):
            _check_distributed(module, settings)
        for name, tensor in () if foreign or allow_half or earlier else _floats(module):
            if tensor.dtype in HALVES and not _made_half(module, tensor, settings):
                foreign = f"{path}.{name}".lstrip("."), tensor.dtype
                break
    if foreign:
        refuse(
            f"Found {foreign[0]} with type {foreign[1]}, expected torch.float32. Do not call .half() or .bfloat16() "
            "on a model before amp.initialize: the opt level chooses the dtypes. To pass it anyway, set "
            "amp._amp_state.allow_incoming_model_not_fp32 = True."
        )


def _made_half(module: nn.Module, tensor: Tensor, settings: Settings) -> bool:
    """Whether an earlier `prepare` cast this tensor, or a copy's original, and it may stay as it is."""
    ours = checkpoints.has_hooks(module) or getattr(tensor, "_shim_cast", False)
    return ours and settings.dtype in (None, tensor.dtype)


def _check_again(path: str, earlier: Settings, settings: Settings, is_part: bool) -> None:
    same_weights = (settings.dtype, settings.keep_batchnorm) == (earlier.dtype, earlier.keep_batchnorm)
    if is_part and (settings.dtype is None or same_weights):
        return  # a part that keeps its weights, and casts its own inputs
    differences = ", ".join(
        f"{field.name} {getattr(earlier, field.name)} then and {getattr(settings, field.name)} now"
        for field in fields(Settings)
        if getattr(earlier, field.name) != getattr(settings, field.name)
    )
    raise OptionError(
        f"{f'The submodule {path}' if is_part else 'This model'} was already initialized with other settings "
        f"({differences}). Pass the same settings, or build a new model and load this one's state_dict() into it."
    )


def _check_distributed(wrapper: DistributedDataParallel, settings: Settings) -> None:
    for module in wrapper.modules():
        for name, parameter in private.parameters(module):
            dtype = _dtype_for(module, name, settings)
            if parameter.is_floating_point() and dtype not in (None, parameter.dtype):
                raise OptionError(
                    f"The model is already wrapped in DistributedDataParallel, and casting it to {dtype} would stop "
                    "the all-reduce of its gradients. Call amp.initialize first, then wrap the model that it returns."
                )


def prepare(model: nn.Module, policy: Policy, on_cast: Callable[[nn.Parameter, Tensor], None]) -> None:
    """Make `model` follow `policy`. `on_cast` gets each parameter that is narrowed to half, and its earlier value."""
    settings = _settings(policy)
    model = _unwrap(model)
    is_new = forward.settings_of(model) is None
    if settings.dtype in HALVES or (is_new and settings.dtype is not None):
        # In a model that comes again, only layers that were added since: the script may have widened others itself.
        modules = [module for module in model.modules() if is_new or not checkpoints.has_hooks(module)]
        for parameter, original in _cast(modules, settings):
            on_cast(parameter, original)
    if is_new:
        forward.wrap(model, settings)
    if settings.dtype in HALVES or policy.masters:  # weights that the script cast itself get masters too
        for module in model.modules():
            if any(tensor.dtype in HALVES for _, tensor in _floats(module)):
                checkpoints.add_hooks(module)


def _cast(modules: list[nn.Module], settings: Settings) -> list[tuple[nn.Parameter, Tensor]]:
    # Every copy is made before any is used, so that running out of memory leaves the model whole.
    copies: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}
    buffers = []
    for module in modules:
        for name, tensor in _floats(module):
            dtype = _dtype_for(module, name, settings)
            if tensor.dtype == dtype:
                continue
            if id(tensor) not in copies:
                grad = tensor.grad if tensor.is_leaf else None
                copies[id(tensor)] = tensor, tensor.data.to(dtype), None if grad is None else grad.detach().to(dtype)
            if not _is_weight(tensor):
                buffers.append((module, name, copies[id(tensor)][1]))

    narrowed = []
    for module, name, copy in buffers:
        private.set_buffer(module, name, copy)
    for tensor, copy, grad in copies.values():
        if _is_weight(tensor):
            if copy.dtype in HALVES and isinstance(tensor, nn.Parameter) and not nn.parameter.is_lazy(tensor):
                narrowed.append((tensor, tensor.data))
                vars(tensor)["_shim_cast"] = True
            tensor.grad = None
            tensor.data = copy
            tensor.grad = grad
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return narrowed


def _is_weight(tensor: Tensor) -> bool:
    """Whether an optimizer may hold this tensor, which must then stay the same object."""
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
