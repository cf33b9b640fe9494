"""Restores the names and call forms that Python, numpy, torch and their neighbours have dropped.

`rules/` has a file for each library and a row for each rule, and `stand_ins/` has the longer replacements.

Every child process loads this package as it starts, by location and under another name, since importing `shim` imports
torch. So its own imports are relative, and a library's rules load only once the script has imported that library.
"""

from __future__ import annotations

import os

from . import hints, importing, summary
from .settings import old_torch, parse_torch_version

__all__ = ["activate", "parse_torch_version"]


def activate() -> None:
    """Turn the rules on in this process, for libraries that are imported already or later.

    It does nothing under `SHIM_LEGACY=0`, or a second time. `SHIM_LEGACY_TORCH` and `SHIM_TRUST_CHECKPOINTS` add the
    rules that must be asked for.
    """
    if os.environ.get("SHIM_LEGACY") == "0":
        return
    old_torch()  # a bad value fails here, and not inside the script's `import torch`
    if (running := importing.running()) is not None:
        running.refresh()
        return
    summary.start()
    hints.start()
    importing.start()
