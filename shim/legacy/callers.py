"""Whose code made the call that a rule is looking at."""

from __future__ import annotations

import os
import sys
from types import FrameType

_SHIM = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_LEGACY = os.path.join(_SHIM, "legacy", "")
_WRAPPERS = (_LEGACY, os.path.join(_SHIM, "core", "casts", ""), os.path.join(_SHIM, "core", "replacing.py"))
_TORCH = {"torch", "torchvision", "torchaudio", "triton"}
_IMPORT_SYSTEM = {"importlib", "_frozen_importlib", "_frozen_importlib_external"}


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _outside(folders: tuple[str, ...]) -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(folders):
        frame = frame.f_back
    return frame


def _is_torchs(frame: FrameType) -> bool:
    return _package(frame) in _TORCH or frame.f_code.co_filename.startswith((_SHIM, "<eval_with_key>"))


def _is_pythons(frame: FrameType) -> bool:
    path = frame.f_code.co_filename
    return _package(frame) in sys.stdlib_module_names and path.startswith((sys.base_prefix, "<frozen"))


def is_script() -> bool:
    """Whether the script's own code made the call, and not an installed library, which may be of any age."""
    return not is_library(_outside(_WRAPPERS))


def is_library(frame: FrameType) -> bool:
    """Whether a frame is Python's, torch's or an installed package's. A package run with -m counts as the script."""
    if _is_torchs(frame) or _is_pythons(frame):
        return True
    started = getattr(sys.modules.get("__main__"), "__package__", None) or ""
    path = frame.f_code.co_filename
    return ("site-packages" in path or "dist-packages" in path) and _package(frame) != started.partition(".")[0]


def asker() -> FrameType:
    """The frame that asked for a name or a module: the nearest outside these rules and the import system."""
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename.startswith(_LEGACY) or _package(frame) in _IMPORT_SYSTEM):
        frame = frame.f_back
    return frame


def place() -> str:
    """The file and line to show the user: the nearest that is not in torch, shim or the standard library."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        path = frame.f_code.co_filename
        if not (_is_pythons(frame) or _is_torchs(frame)):
            return f"{path.removeprefix(os.path.join(os.getcwd(), ''))}:{frame.f_lineno}"
        frame = frame.f_back
    return "inside a library"
