"""Preparing a model for a policy, in place: its weights' dtype, its `forward` and its checkpoints."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import fields, replace

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.parametrize import is_parametrized

from shim.core import casts
from shim.core.casts import mixed
from shim.core.model import float32, forward, harm
from shim.core.model import state_dict as checkpoints
from shim.core.model.forward import Settings
from shim.core.model.patterns import wrapped_by
from shim.core.policy import HALVES, OptionError, Policy
from shim.core.replicas import shards
from shim.torch_private import modules as private

CAST = "_shim_cast"  # an attribute of each parameter that was narrowed here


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
    inner = wrapped_by(model)
    return model if inner is None else _unwrap(inner)


def _dtype_for(
    module: nn.Module, name: str, tensor: Tensor, settings: Settings, kept: float32.Plan
) -> torch.dtype | None:
    """A batch norm that is not affine may have parameters of its own, which it applies to its half output."""
    if id(tensor) in kept.tensors and settings.dtype in HALVES:
        return torch.float32
    is_norm = settings.keep_batchnorm and private.is_batch_norm(module)
    if is_norm and (getattr(module, "affine", True) or name in ("running_mean", "running_var", "weight", "bias")):
        return torch.float32
    return settings.dtype


def device_types(model: nn.Module) -> set[str]:
    """Where the model computes: the device types of its parameters, or of its buffers if it has none."""
    devices = {parameter.device for module in model.modules() for _, parameter in private.parameters(module)}
    devices |= shards.compute_devices(list(model.parameters())) if shards.running() else set()
    return {device.type for device in devices or {buffer.device for buffer in model.buffers()}}


def check(model: nn.Module, policy: Policy, refuse: Callable[[str], None], allow_half: bool) -> None:
    """Raise, or call `refuse`, if `model` should not be prepared for `policy`. Changes nothing."""
    settings = _settings(policy)
    float32.check(model)
    foreign = None
    derived: set[nn.Module] = set()  # a parametrization of a cast layer makes its tensors from the half weight
    for path, module in model.named_modules():
        earlier = forward.settings_of(module)
        if earlier is not None and earlier != settings:
            _check_again(path, earlier, settings, is_part=module is not _unwrap(model))
        if isinstance(module, DistributedDataParallel):
            _check_distributed(module, settings, float32.plan(model))
        if is_parametrized(module) and checkpoints.has_hooks(module):
            derived.update(module.get_submodule("parametrizations").modules())
        for name, tensor in () if foreign or allow_half or earlier else private.floats(module):
            if tensor.dtype in HALVES and not _made_half(module, tensor, settings, module in derived):
                foreign = f"{path}.{name}".lstrip("."), tensor.dtype
                break
    if foreign:
        refuse(
            f"Found {foreign[0]} with type {foreign[1]}, expected torch.float32. Do not call .half() or .bfloat16() "
            "on a model before amp.initialize: the opt level chooses the dtypes. To pass it anyway, set "
            "amp._amp_state.allow_incoming_model_not_fp32 = True."
        )


def _made_half(module: nn.Module, tensor: Tensor, settings: Settings, is_derived: bool) -> bool:
    """Whether an earlier `prepare` cast this tensor, or a copy's original, and it may stay as it is."""
    ours = is_derived or checkpoints.has_hooks(module) or getattr(tensor, CAST, False)
    return ours and settings.dtype in (None, tensor.dtype)


def _check_again(path: str, earlier: Settings, settings: Settings, is_part: bool) -> None:
    same_weights = (settings.dtype, settings.keep_batchnorm) == (earlier.dtype, earlier.keep_batchnorm)
    if is_part and (settings.dtype is None or same_weights):
        return  # a part that keeps its weights, and casts its own inputs
    differences = ", ".join(
        f"{field.name} {getattr(earlier, field.name)} then and {getattr(settings, field.name)} now"
        for field in fields(Settings)
        if field.compare and getattr(earlier, field.name) != getattr(settings, field.name)
    )
    raise OptionError(
        f"{f'The submodule {path}' if is_part else 'This model'} was already initialized with other settings "
        f"({differences}). Pass the same settings, or call amp.restore(model, optimizer) first."
    )


def _check_distributed(wrapper: DistributedDataParallel, settings: Settings, kept: float32.Plan) -> None:
    for module in wrapper.modules():
        for name, parameter in private.parameters(module):
            dtype = _dtype_for(module, name, parameter, settings, kept)
            if parameter.is_floating_point() and dtype not in (None, parameter.dtype):
                raise OptionError(
                    f"The model is already wrapped in DistributedDataParallel, and casting it to {dtype} would stop "
                    "the all-reduce of its gradients. Call amp.initialize first, then wrap the model that it returns."
                )


def _to_cast(model: nn.Module, settings: Settings) -> list[tuple[str, nn.Module]]:
    """In a model that comes again, only layers that were added since: the script may have widened others itself."""
    if forward.settings_of(model) is None:
        return list(model.named_modules()) if settings.dtype is not None else []
    return [item for item in model.named_modules() if settings.dtype in HALVES and not checkpoints.has_hooks(item[1])]


def warn_of_harm(models: Sequence[nn.Module], optimized: Sequence[Tensor], policy: Policy) -> None:
    """Say what `prepare` would do to these models beyond rounding. `optimized` are the optimizers' parameters."""
    settings = _settings(policy)
    if settings.dtype not in HALVES:
        return
    changing: list[harm.Cast] = []
    others = []
    for model in map(_unwrap, models):
        kept = float32.plan(model)
        for path, module in _to_cast(model, settings):
            for name, tensor in private.floats(module):
                key, dtype = f"{path}.{name}".lstrip("."), _dtype_for(module, name, tensor, settings, kept)
                if dtype is None or dtype == tensor.dtype:
                    others.append((key, tensor))
                else:
                    changing.append((key, tensor, dtype))
    harm.warn_of_infinities(changing, "amp.initialize")
    harm.warn_of_broken_ties(changing, others + [("an optimizer's parameter", tensor) for tensor in optimized])


def prepare(model: nn.Module, policy: Policy, on_cast: Callable[[nn.Parameter, Tensor], None]) -> None:
    """Make `model` follow `policy`. `on_cast` gets each parameter that is narrowed to half, and its earlier value."""
    apply(_unwrap(model), _settings(policy), on_cast, has_masters=bool(policy.masters))


def apply(
    model: nn.Module, settings: Settings, on_cast: Callable[[nn.Parameter, Tensor], None], has_masters: bool = False
) -> None:
    """`prepare`, from the settings that a model keeps."""
    kept = float32.plan(model)
    _narrow(model, settings, kept, on_cast)
    has_low_precision = settings.half is not None or settings.dtype in HALVES
    if kept and has_low_precision:
        is_whole = any(module is model for module in kept.modules)
        settings = replace(settings, kept=forward.Kept(is_whole, kept.parameters, kept.buffers))
    if (earlier := forward.forward_of(model)) is not None:
        earlier.use(replace(earlier.settings, kept=settings.kept))  # a kept layer may have been added since
    else:
        forward.wrap(model, settings)
        if settings.half is not None:
            casts.cast_in_hooks(model.parameters(), wanted=True)
    for weight in model.parameters() if kept and has_low_precision else ():
        if id(weight) in kept.tensors and weight.dtype is torch.float32:
            mixed.mark(weight)
    for module, dtype in float32.borders(model, kept) if has_low_precision else ():
        forward.add_border(module, dtype)
    if settings.dtype in HALVES or has_masters:  # weights that the script cast itself get masters too
        for module in model.modules():
            # A parametrized layer gets its weight back if the parametrization is removed.
            if any(tensor.dtype in HALVES for _, tensor in private.floats(module)) or is_parametrized(module):
                checkpoints.add_hooks(module)


def _narrow(
    model: nn.Module, settings: Settings, kept: float32.Plan, on_cast: Callable[[nn.Parameter, Tensor], None]
) -> None:
    modules = [module for _, module in _to_cast(model, settings)]
    before = [(module, name, tensor, tensor.data) for module in modules for name, tensor in private.floats(module)]

    def narrowed(module: nn.Module, name: str, tensor: Tensor) -> Tensor | None:
        dtype = _dtype_for(module, name, tensor, settings, kept)
        return None if dtype in (None, tensor.dtype) else tensor.data.to(dtype)

    convert(modules, narrowed)
    told = set()
    for module, name, tensor, value in before:
        dtype = tensor.dtype if _is_weight(tensor) else dict(private.buffers(module))[name].dtype
        if dtype not in HALVES or dtype == value.dtype or nn.parameter.is_lazy(tensor):
            continue
        if not isinstance(tensor, nn.Parameter):
            checkpoints.remember_buffer(module, name, value, dtype)
        elif id(tensor) not in told:
            told.add(id(tensor))
            vars(tensor)[CAST] = True
            on_cast(tensor, value)


def convert(modules: list[nn.Module], new_value: Callable[[nn.Module, str, Tensor], Tensor | None]) -> None:
    """Give these modules' floating tensors their `new_value`, unless that is None. A shared tensor is asked once."""
    # Every copy is made before any is used, so that running out of memory leaves the model whole.
    copies: dict[int, tuple[Tensor, Tensor, Tensor | None]] = {}
    buffers = []
    for module in modules:
        for name, tensor in private.floats(module):
            if id(tensor) not in copies and (copy := new_value(module, name, tensor)) is not None:
                grad = tensor.grad if tensor.is_leaf else None
                copies[id(tensor)] = tensor, copy, None if grad is None else grad.detach().to(copy.dtype)
            if id(tensor) in copies and not _is_weight(tensor):
                buffers.append((module, name, copies[id(tensor)][1]))

    for module, name, copy in buffers:
        private.set_buffer(module, name, copy)
    for tensor, copy, grad in copies.values():
        if _is_weight(tensor):
            tensor.grad = None
            tensor.data = copy
            tensor.grad = grad
    for module in modules:
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()


def _is_weight(tensor: Tensor) -> bool:
    """Whether an optimizer may hold this tensor, which must then stay the same object."""
    return isinstance(tensor, nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
