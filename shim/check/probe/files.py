"""The files by which one run may reach into the next, as when a script resumes from any checkpoint that it finds."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shim.check.trace import Orders
from shim.kernels import cache

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TORCH_HOME", "HF_HOME")


def _caches() -> list[str]:
    """How the paths of compiled kernels and downloads begin. Runs share those, and none is a checkpoint."""
    named = filter(None, map(os.environ.get, _CACHE_VARIABLES))
    usual = cache.folder(), cache.general_folder(), os.path.expanduser("~/.triton")
    folders = [os.path.abspath(str(folder)) for folder in (*usual, *named)]
    apart = [os.path.join(folder, "") for folder in folders if not Path.cwd().is_relative_to(folder)]
    return [*apart, os.path.join(tempfile.gettempdir(), "torchinductor_")]


class FileWatcher:
    """Notes what is read that an earlier run wrote, and what is newly made once training has begun."""

    def __init__(self, orders: Orders, is_training: Callable[[], bool], note: Callable[[str, object], None]) -> None:
        self._orders, self._is_training, self._note = orders, is_training, note
        self._ignored = (os.path.dirname(orders.folder), "/proc/", "/sys/", "/dev/", *_caches())
        self._made: set[Path] = set()
        self._run_began = os.path.getmtime(os.path.join(orders.folder, "began"))

    def start(self) -> None:
        sys.addaudithook(self._audit)
        save = torch.save

        @functools.wraps(save)
        def watched(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:  # it opens its file in C++
            self._audit("open", (f, "w", os.O_CREAT | os.O_WRONLY))
            save(obj, f, *args, **kwargs)

        torch.save = watched

    def _audit(self, event: str, details: tuple[Any, ...]) -> None:
        if event not in ("open", "os.mkdir", "os.rename") or not isinstance(details[0], str | os.PathLike):
            return
        with contextlib.suppress(OSError, TypeError, ValueError):
            path = Path(os.path.abspath(details[0]))
            if str(path).startswith(self._ignored) or "__pycache__" in path.parts:
                return
            if event == "os.rename":  # what it renames may be the user's, and so may what it replaces
                if not os.path.lexists(target := Path(os.path.abspath(details[1]))):
                    for made in [made for made in self._made if made.is_relative_to(path)]:
                        self._add(target / made.relative_to(path))
            elif not os.path.lexists(path):
                if (event == "os.mkdir" or details[2] & os.O_CREAT) and self._is_training():
                    self._add(path)
            elif event == "open" and not details[2] & (os.O_WRONLY | os.O_RDWR) and self._is_leftover(path):
                self._note("leftovers", str(path))

    def _add(self, path: Path) -> None:
        self._made.add(path)
        self._note("made", str(path))

    def _is_leftover(self, path: Path) -> bool:
        return os.path.isfile(path) and self._orders.began < os.path.getmtime(path) <= self._run_began
