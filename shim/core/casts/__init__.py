"""The casts of O1 and O4: autocast left on, with rules added wherever Apex chose another dtype."""

from shim.core.casts.state import active, for_model, is_off_by_autocast, resumed, suspended
from shim.core.casts.switch import disable, enable, follow, register, set_functional_rules
from shim.core.casts.wrappers import Kind, casting

__all__ = [
    "Kind",
    "active",
    "casting",
    "disable",
    "enable",
    "follow",
    "for_model",
    "is_off_by_autocast",
    "register",
    "resumed",
    "set_functional_rules",
    "suspended",
]
