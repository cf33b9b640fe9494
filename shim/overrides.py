"""What `initialize` is really asked for: its loosely typed `enabled`, and the flags of `shim run`."""

from __future__ import annotations

import os
from typing import Any

from shim.core import events, policy
from shim.core.policy import Policy

_YES, _NO = ("true", "1", "yes", "on"), ("false", "0", "no", "off", "none", "")
_IN_BFLOAT16 = {"O1": "O4", "O2": "O5"}


def is_on(variable: str) -> bool:
    """Whether an environment variable of ours says yes."""
    value = os.environ.get(variable, "").strip().lower()
    if value not in _YES + _NO:
        raise policy.OptionError(f"{variable}={os.environ[variable]!r} is not valid. Set it to 1 or 0.")
    return value in _YES


def read_enabled(enabled: Any, opt_level: Any) -> tuple[bool, Any]:
    """`enabled` and `opt_level`. Apex took any text for True, be it "False" or a level that was given by position."""
    if not isinstance(enabled, str):
        return bool(enabled), opt_level
    text = enabled.strip()
    if text.lower() in _YES + _NO:
        return text.lower() in _YES, opt_level
    level = text.upper() if text.upper() in policy.LEVELS and opt_level == "O1" else opt_level
    if level != opt_level or text.upper() != level:
        events.warn_at_caller(
            f"amp.initialize got enabled={enabled!r}, and goes on at {level}. Its third argument is `enabled`, which "
            "is True or False: give the level by name, as in opt_level='O2'."
        )
    return True, level


def forced_level(asked: Any) -> Any:
    """The level after `--opt-level` and `--bf16`."""
    level = os.environ.get("SHIM_OPT_LEVEL") or asked
    if not is_on("SHIM_BF16"):
        return level
    if policy.level(level).level in ("O0", "O3"):
        events.warn_at_caller(
            f"--bf16 has no effect at {level}: it turns O1 into O4 and O2 into O5. Use --opt-level O5."
        )
    return _IN_BFLOAT16.get(level, level)


def options_for(level: Any, asked: Any, options: dict[str, Any]) -> dict[str, Any]:
    """The script's overrides were meant for its own level. Its bfloat16 twin takes those that name no dtype."""
    if level == asked:
        return options
    is_twin = isinstance(asked, str) and _IN_BFLOAT16.get(asked) == level
    return {name: value for name, value in options.items() if is_twin and value not in policy.HALVES}


def explain_new_casts(asked: Any, chosen: Policy) -> None:
    """A script that was written for float32 weights may rely on them in ways that no error shows."""
    written_for = policy.LEVELS.get(asked) if isinstance(asked, str) else None
    if chosen.model_dtype in policy.HALVES and written_for and written_for.model_dtype not in policy.HALVES:
        dtype = str(chosen.model_dtype).removeprefix("torch.")
        events.warn_at_caller(
            f"The script asks for {asked}, which keeps the model in float32, and --opt-level {chosen.level} casts it "
            f"to {dtype}. An EMA or other copy of the model is then {dtype} too and may stop moving, buffers are "
            "rounded, and edits of model.parameters() or their gradients miss the optimizer. `shim check` finds "
            "these; --bf16 alone changes the precision and leaves the model in float32."
        )
