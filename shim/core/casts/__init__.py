"""The casts of O1 and O4: autocast left on, with rules added wherever Apex chose another dtype."""

from shim.core.casts.hooks import cast_in_hooks
from shim.core.casts.registry import register, set_functional_rules
from shim.core.casts.state import active, for_model, is_off_by_autocast, resumed, suspended
from shim.core.casts.switch import add_model, disable, enable, enable_without_model, follow, remove_model
from shim.core.casts.wrappers import Kind, casting

__all__ = [
    "Kind",
    "active",
    "add_model",
    "cast_in_hooks",
    "casting",
    "disable",
    "enable",
    "enable_without_model",
    "follow",
    "for_model",
    "is_off_by_autocast",
    "register",
    "remove_model",
    "resumed",
    "set_functional_rules",
    "suspended",
]
