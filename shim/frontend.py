"""`initialize`, and the older `init`."""

from __future__ import annotations

import importlib
import os
import warnings
from typing import Any

import torch

from shim import arguments, lists
from shim._amp_state import Handle, add_private_names
from shim.core import casts, policy, ranks, session, setup
from shim.core.models import device_types
from shim.core.policy import OptionError, Policy
from shim.core.scaler import Scaling
from shim.scaler_state import load_state_dict, state_dict

#: With the two functions that scripts also import from `apex.amp.frontend`.
__all__ = ["fuse_stock_optimizers", "init", "initialize", "load_state_dict", "state_dict"]


def _refuse(message: str) -> None:
    if not session.current.lenient:
        raise OptionError(message)
    warnings.warn(message, stacklevel=4)


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: Any = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Prepare models and optimizers, in place, for mixed precision.

    `models` and `optimizers` are each one object, or a list, tuple or dict of them. They come back as they were
    passed: as a pair, or the models alone if `optimizers` is None. An option that is not None overrides the level.

    O0: float32. O1: operations cast their arguments to float16 or float32. O2: a float16 model with float32 master
    weights. O3: a float16 model. O4 and O5: O1 and O2 in bfloat16.

        model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
        with amp.scale_loss(loss, optimizer) as scaled_loss:
            scaled_loss.backward()
        optimizer.step()
    """
    result = models if optimizers is None else (models, optimizers)
    if not enabled:
        setup.bypass(arguments.optimizers(optimizers), policy.LEVELS["O0"])
        return result

    modules, given = arguments.models(models), arguments.optimizers(optimizers)
    overrides = {
        "cast_model_type": cast_model_type,
        "patch_torch_functions": patch_torch_functions,
        "keep_batchnorm_fp32": keep_batchnorm_fp32,
        "master_weights": master_weights,
    }
    forced = os.environ.get("SHIM_OPT_LEVEL")
    if forced and forced != opt_level:  # the script's overrides were meant for its own level
        opt_level, overrides = forced, {}
    chosen = policy.resolve(
        opt_level, refuse=_refuse, scale=loss_scale, cast_model_outputs=cast_model_outputs, **overrides
    )
    scaling = Scaling.checked(chosen.loss_scale, min_loss_scale, max_loss_scale)
    loss_count = arguments.integer("num_losses", num_losses, 1)
    verbosity = arguments.integer("verbosity", verbosity, 0)
    setup.check(modules, given, chosen, scaling, loss_count, _refuse)

    bindings, fresh = setup.prepare(modules, given, chosen, scaling, loss_count)
    for optimizer, binding in zip(given, bindings, strict=True):
        add_private_names(optimizer, binding)
    if chosen.casts:
        devices = {device for module in modules for device in device_types(module)}
        _enable_casts(devices | {param.device.type for param in setup.parameters_of(given)}, chosen.half)
    if os.environ.get("SHIM_DIAGNOSE") == "1":
        for module in modules:
            importlib.import_module("shim.diagnosis").diagnose(module)
    if fresh:
        session.current.verbosity = verbosity
        if verbosity and _rank() == 0:
            print(_banner(chosen))
    return result


def _rank() -> int:
    return torch.distributed.get_rank() if ranks.running() else 0


def _banner(chosen: Policy) -> str:
    half = str(chosen.half).removeprefix("torch.")
    parts = [f"{str(chosen.model_dtype).removeprefix('torch.')} model"] if chosen.model_dtype else []
    parts += [f"operations cast to {half}"] if chosen.casts else []
    parts += ["float32 batch norms"] if chosen.keep_batchnorm else []
    parts += ["float32 master weights"] if chosen.masters else []
    return f"Selected optimization level {chosen.level}: {', '.join([*parts, f'loss scale {chosen.loss_scale}'])}."


def _enable_casts(devices: set[str], half: torch.dtype, allow_banned: bool = False) -> None:
    """Without any tensor to go by, the casts are for the accelerator, else for the CPU."""
    accelerator = None if devices else torch.accelerator.current_accelerator(check_available=True)
    lists.apply_edits()
    casts.enable(devices or {accelerator.type if accelerator else "cpu"}, half, allow_banned)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> Handle:
    """Turn O1's casts on without a model. Scaling needs `initialize`, so the three middle options have no effect."""
    policy.loss_scale(loss_scale)
    if enabled:
        _enable_casts(set(), torch.float16, allow_banned)
    return Handle(bool(enabled))


def fuse_stock_optimizers(enabled: bool = True) -> None:
    """Choose whether shim's kernels do the work of torch's SGD, Adam, AdamW and `clip_grad_norm_` (the default)."""
    session.current.fuse_stock = policy.switch("enabled", enabled)
