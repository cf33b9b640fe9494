"""Mixed precision for Catalyst 22.4. The engines import Catalyst when first named; `initialize_apex` never does."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from shim.catalyst.options import initialize_apex

if TYPE_CHECKING:
    from shim.catalyst.engines import AmpEngine, DistributedAmpEngine

__all__ = ["AmpEngine", "DistributedAmpEngine", "initialize_apex"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        importlib.import_module("catalyst.core.engine").Engine  # noqa: B018 (earlier versions have IEngine)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"{name} needs Catalyst 22.4 ({error}). Install it with `uv pip install catalyst==22.4`: pip 24.1 and "
            "later refuse that version. Earlier versions call Apex themselves: use `python -m shim run`."
        ) from error
    return getattr(importlib.import_module("shim.catalyst.engines"), name)
