"""Makes ``apex``, ``amp_C`` and ``apex_C`` importable, on request only.

Every child process loads this package as it starts, under another name: so its imports are relative, and cheap.
"""

from __future__ import annotations

import os

from .. import legacy
from . import finder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import MutableMapping

__all__ = ["install"]

_STARTUP = os.path.join(os.path.dirname(os.path.realpath(__file__)), "startup")


def install() -> None:
    """Serve Apex's modules from shim, and restore what old scripts need of torch, numpy and Python.

    This holds for this process and the Python processes that it starts. `SHIM_LEGACY=0` leaves the second part out.
    Call it before importing a library that looks for Apex: most look once. A second call changes nothing.
    """
    activate()
    pass_on(os.environ)


def activate() -> None:
    """Turn the alias and the legacy rules on in this process."""
    finder.activate()
    legacy.activate()


def pass_on(environment: MutableMapping[str, str]) -> None:
    """Have every Python that starts with `environment` call `activate`."""
    search_path = environment.get("PYTHONPATH")
    entries = search_path.split(os.pathsep) if search_path else []
    # First, because Python runs only the first sitecustomize on the path. Ours goes on to the next.
    environment["PYTHONPATH"] = os.pathsep.join([_STARTUP, *(entry for entry in entries if entry != _STARTUP)])
    environment["SHIM_STARTUP"] = _STARTUP  # for shim.pth, where a shell script sets PYTHONPATH itself
