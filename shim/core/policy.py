"""What an opt level means, as a frozen record, and the checks on its overrides."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

HALVES = (torch.float16, torch.bfloat16)


class OptionError(RuntimeError, ValueError):
    """A bad argument. Apex raised RuntimeError for these; Python's convention is ValueError."""


@dataclass(frozen=True)
class Policy:
    """How models are cast and optimizers are fed."""

    level: str
    model_dtype: torch.dtype | Literal[False] | None  #: None and False both leave the model's dtypes alone
    casts: bool  #: whether operations cast their own arguments
    keep_batchnorm: bool | None
    masters: bool | None
    loss_scale: float | Literal["dynamic"]
    half: torch.dtype = torch.float16  #: the low precision that the casts use
    output_dtype: torch.dtype | None = None  #: None: float32 where the model is cast, else untouched


@dataclass(frozen=True)
class ScalePolicy:
    """The settings that one call's scalers share."""

    loss_scale: float | Literal["dynamic"]
    minimum: float | None
    maximum: float

    @classmethod
    def checked(cls, loss_scale: float | Literal["dynamic"], minimum: Any, maximum: Any) -> ScalePolicy:
        lowest = None if minimum is None else positive_scale("min_loss_scale", minimum)
        highest = 2.0**127 if maximum in (None, math.inf) else positive_scale("max_loss_scale", maximum)
        if loss_scale == "dynamic" and lowest is not None and lowest > highest:
            raise OptionError(f"min_loss_scale={minimum!r} is above max_loss_scale={maximum!r}. Lower the first.")
        return cls(loss_scale, lowest, highest)


LEVELS = {
    policy.level: policy
    for policy in (
        Policy("O0", torch.float32, False, None, False, 1.0),
        Policy("O1", None, True, None, None, "dynamic"),
        Policy("O2", torch.float16, False, True, True, "dynamic"),
        Policy("O3", torch.float16, False, False, False, 1.0),
        Policy("O4", None, True, None, None, 1.0, torch.bfloat16),
        Policy("O5", torch.bfloat16, False, True, True, 1.0, torch.bfloat16),
    )
}


def level(name: object) -> Policy:
    """The defaults of a level."""
    if isinstance(name, str) and name in LEVELS:
        return LEVELS[name]
    hint = ""
    if isinstance(name, str) and f"O{name[1:]}" in LEVELS and name[0] in "0o":
        mistake = "the number zero" if name[0] == "0" else "a small o"
        hint = f" A level starts with the capital letter O, not {mistake}: write 'O{name[1:]}'."
    raise OptionError(f"Unexpected optimization level {name!r}. The choices are {', '.join(LEVELS)}.{hint}")


def positive_scale(name: str, value: Any, choices: str = "a positive, finite number") -> float:
    """`value` as a float that float32 can hold, and whose reciprocal it can hold too."""
    try:
        number = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        number = math.nan
    if not 2.0**-126 <= number <= 2.0**127:
        raise OptionError(f"{name}={value!r} is not valid. Pass {choices} within float32's range.")
    return number


def loss_scale(value: Any) -> float | Literal["dynamic"]:
    if isinstance(value, str) and value == "dynamic":
        return "dynamic"
    return positive_scale("loss_scale", value, "'dynamic' or a positive, finite number")


def parse_bool(name: str, value: Any) -> bool:
    """A bool, also from the strings and integers that argument parsers hand over."""
    if isinstance(value, str | numbers.Integral) and value in (True, False, "True", "False"):
        return value in (True, "True")
    raise OptionError(f"{name}={value!r} is not valid. The choices are True, False, 'True', 'False' and None.")


def _dtype(name: str, value: Any) -> torch.dtype:
    choices = (*HALVES, torch.float32, torch.float64)
    if isinstance(value, torch.dtype) and value in choices:
        return value
    raise OptionError(f"{name}={value!r} is not valid. The choices are {', '.join(map(str, choices))} and None.")


def resolve(
    name: object,
    *,
    refuse: Callable[[str], None],
    cast_model_type: Any = None,
    patch_torch_functions: Any = None,
    keep_batchnorm_fp32: Any = None,
    master_weights: Any = None,
    scale: Any = None,
    cast_model_outputs: Any = None,
) -> Policy:
    """A level with every override that is not None applied. `refuse` hears of combinations that make no sense."""
    policy = level(name)
    changes: dict[str, Any] = {}
    if cast_model_type is not None:
        changes["model_dtype"] = False if cast_model_type is False else _dtype("cast_model_type", cast_model_type)
    if patch_torch_functions is not None:
        changes["casts"] = parse_bool("patch_torch_functions", patch_torch_functions)
    if keep_batchnorm_fp32 is not None:
        changes["keep_batchnorm"] = parse_bool("keep_batchnorm_fp32", keep_batchnorm_fp32)
    if master_weights is not None:
        changes["masters"] = parse_bool("master_weights", master_weights)
    if scale is not None:
        changes["loss_scale"] = loss_scale(scale)
    if cast_model_outputs is not None:
        changes["output_dtype"] = _dtype("cast_model_outputs", cast_model_outputs)
    if changes.get("model_dtype") in HALVES:
        changes["half"] = changes["model_dtype"]

    if policy.casts:
        for option, value, senseless in (
            ("cast_model_type", cast_model_type, changes.get("model_dtype") in HALVES),
            ("keep_batchnorm_fp32", keep_batchnorm_fp32, keep_batchnorm_fp32 is not None),
            ("master_weights", master_weights, master_weights is not None),
        ):
            if senseless:
                refuse(
                    f"{option}={value!r} makes no sense at {policy.level}, which casts operations and keeps the "
                    f"weights in float32. Leave {option} at None, or use O2 or O5."
                )
    return replace(policy, **changes)
