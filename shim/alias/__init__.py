"""Makes ``apex``, ``amp_C`` and ``apex_C`` importable, on request only."""

from __future__ import annotations

import os
from pathlib import Path

from shim.alias.finder import activate

__all__ = ["install"]

_STARTUP = str(Path(__file__).resolve().with_name("startup"))


def install() -> None:
    """Serve Apex's modules from shim, in this process and in the Python processes that it starts.

    Call it before importing a library that looks for Apex: most look once. A second call changes nothing.
    """
    activate()
    search_path = os.environ.get("PYTHONPATH")
    entries = search_path.split(os.pathsep) if search_path else []
    # First, because Python runs only the first sitecustomize on the path. Ours goes on to the next.
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])
