"""`initialize`, and the older `init`."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

import torch

from shim import arguments, idle_flags, keeping, lists, overrides, torch_checkpoint_patch
from shim._amp_state import Handle, add_private_names
from shim.core import casts, events, policy, session
from shim.core.loop import initialize as setup
from shim.core.loop import restore as undoing
from shim.core.model.prepare import device_types, warn_of_harm
from shim.core.policy import OptionError, Policy, ScalePolicy
from shim.core.replicas import ddp
from shim.scaler_state import load_state_dict, state_dict
from shim.torch_clip_patch import clip_on_kernels
from shim.torch_private import versions

#: With the two functions that scripts also import from `apex.amp.frontend`.
__all__ = ["fuse_stock_optimizers", "init", "initialize", "load_state_dict", "restore", "state_dict"]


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

    An option that is not None overrides the level. If anything is refused, nothing has changed.

    Args:
        models: One `nn.Module`, or a list, tuple or dict of them, in float32 and on their device.
        optimizers: One optimizer, or a list, tuple or dict of them.
        enabled: With False, everything comes back untouched and `scale_loss` yields the loss itself.
        opt_level: "O0" is float32. "O1" casts each operation's arguments to float16 or float32. "O2" is a float16
            model with float32 master weights. "O3" is a float16 model. "O4" and "O5" are O1 and O2 in bfloat16.
        cast_model_type: The dtype for the model's weights and inputs. False leaves them alone.
        patch_torch_functions: Whether operations cast their arguments, as at O1.
        keep_batchnorm_fp32: Whether batch norms stay in float32 when the model is cast.
        master_weights: Whether the optimizer updates float32 copies of half weights.
        loss_scale: "dynamic", or a fixed number to multiply the loss by.
        cast_model_outputs: The dtype of the model's outputs. A model that was cast gives float32 by default.
        num_losses: How many loss scales to keep. `scale_loss` picks one by its `loss_id`.
        verbosity: 0 silences the line about the level, and those about skipped steps.
        min_loss_scale: The lowest that a dynamic scale may fall.
        max_loss_scale: The highest that a dynamic scale may grow.

    Returns:
        `(models, optimizers)` as they were passed, or the models alone if `optimizers` is None.
    """
    result = models if optimizers is None else (models, optimizers)
    enabled, asked = overrides.read_enabled(enabled, opt_level)
    idle_flags.note_initialize(enabled)
    if not enabled:
        setup.bypass(arguments.optimizers(optimizers), policy.LEVELS["O0"])
        return result

    modules, given = arguments.models(models), arguments.optimizers(optimizers)
    options = {
        "cast_model_type": cast_model_type,
        "patch_torch_functions": patch_torch_functions,
        "keep_batchnorm_fp32": keep_batchnorm_fp32,
        "master_weights": master_weights,
    }
    level = overrides.forced_level(asked)
    options = overrides.options_for(level, asked, options)
    chosen = policy.resolve(level, refuse=_refuse, scale=loss_scale, cast_model_outputs=cast_model_outputs, **options)
    scaling = ScalePolicy.checked(chosen.loss_scale, min_loss_scale, max_loss_scale)
    loss_count = arguments.integer("num_losses", num_losses, 1)
    verbosity = arguments.integer("verbosity", verbosity, 0)
    diagnose, fast = overrides.is_on("SHIM_DIAGNOSE"), overrides.is_on("SHIM_FAST")
    setup.check(modules, given, chosen, scaling, loss_count, _refuse)
    keeping.follow_flag(modules)
    warn_of_harm(modules, setup.parameters_of(given), chosen)
    if level != asked:
        overrides.explain_new_casts(asked, chosen)

    records, fresh = setup.prepare(modules, given, chosen, scaling, loss_count)
    for optimizer, record in zip(given, records, strict=True):
        add_private_names(optimizer, record)
    if chosen.casts:
        devices = {device for module in modules for device in device_types(module)}
        _enable_casts(devices | {param.device.type for param in setup.parameters_of(given)}, chosen.half)
    if given and (chosen.level != "O0" or chosen.masters):
        clip_on_kernels.apply()
    if (chosen.model_dtype in policy.HALVES or chosen.masters) and torch.distributed.is_available():
        torch_checkpoint_patch.apply_if_cheap(bool(given))
    for module in modules if diagnose else ():
        importlib.import_module("shim.diagnosis").diagnose(module)
    if fast:
        importlib.import_module("shim.fast").speed_up_all(modules, given)
    if fresh:
        session.current.verbosity = verbosity
        if verbosity and _rank() == 0:
            print(_banner(chosen))
    events.tell("initialized", modules, records, chosen)
    return result


def restore(models: Any, optimizers: Any = None) -> Any:
    """Make initialized models and optimizers plain float32 ones again, in place. `initialize` may then be called anew.

    The weights get their masters' values, and the optimizers keep their state. `scale_loss` goes on taking those
    optimizers, and yields the loss itself. Once no model needs casts, torch is as it was.

    Args:
        models: One model, or a list, tuple or dict of them.
        optimizers: Their optimizers. Any other initialized optimizer of these models is restored too.

    Returns:
        `(models, optimizers)` as they were passed, or the models alone if `optimizers` is None.
    """
    undoing.restore(arguments.models(models), arguments.optimizers(optimizers))
    return models if optimizers is None else (models, optimizers)


def _rank() -> int:
    return torch.distributed.get_rank() if ddp.running() else 0


def _banner(chosen: Policy) -> str:
    half = str(chosen.half).removeprefix("torch.")
    parts = [f"{str(chosen.model_dtype).removeprefix('torch.')} model"] if chosen.model_dtype else []
    parts += [f"operations cast to {half}"] if chosen.casts else []
    parts += ["float32 batch norms"] if chosen.keep_batchnorm else []
    parts += ["float32 master weights"] if chosen.masters else []
    return f"Selected optimization level {chosen.level}: {', '.join([*parts, f'loss scale {chosen.loss_scale}'])}."


def _default_device() -> str:
    """Without any tensor to go by, the casts are for the accelerator, else for the CPU."""
    return versions.accelerator_type() or "cpu"


def _enable_casts(devices: set[str], half: torch.dtype) -> None:
    lists.apply_edits()
    casts.enable(devices or {_default_device()}, half)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> Handle:
    """Turn O1's casts on without a model. Loss scaling needs `initialize`.

    Args:
        enabled: With False, nothing changes.
        loss_scale: Checked, and otherwise ignored.
        enable_caching: Ignored.
        verbose: Ignored.
        allow_banned: Let `binary_cross_entropy` take half input, which it casts to float32.
    """
    policy.loss_scale(loss_scale)
    if enabled:
        lists.apply_edits()
        casts.enable_without_model(_default_device(), allow_banned)
    return Handle(bool(enabled))


def fuse_stock_optimizers(enabled: bool = True) -> None:
    """Choose whether shim's kernels do the work of torch's SGD, Adam, AdamW and `clip_grad_norm_` (the default).

    Args:
        enabled: With False, torch's own code runs. `SHIM_FUSE_STOCK=0` does the same.
    """
    session.current.fuse_stock = policy.parse_bool("enabled", enabled)
