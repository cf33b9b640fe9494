"""Keeping a script that resumes by itself from going on where the check's last run stopped."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
from pathlib import Path

from shim.check.processes import Run
from shim.check.text import listing


class Checkpoints:
    """Once a run reads what an earlier one made, the files that runs make are moved aside. None is ever deleted."""

    def __init__(self) -> None:
        self._made: set[Path] = set()
        self._moved: dict[str, None] = {}
        self._resumed_from: str | None = None

    @functools.cached_property
    def _kept(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="shim-check-moved-", dir=os.getcwd()))

    @property
    def note(self) -> str | None:
        if not self._moved:
            return None
        return (
            f"The script resumes from {self._resumed_from}. So the files that the check's runs made while they trained "
            f"were moved to {self._kept}, by run: {listing(list(self._moved), 12)}."
        )

    def after(self, run: Run, number: int) -> bool:
        """Clear up if need be. True if this run was the first to resume, and so has to be repeated."""
        is_first = self._resumed_from is None
        if is_first:
            self._resumed_from = next((name for name in run.notes.leftovers if Path(name) in self._made), None)
        self._made.update(map(Path, run.notes.made))
        if self._resumed_from is None:
            return False
        made, self._made = self._made, set()
        for path in sorted(made, reverse=True):  # a folder comes after what is in it
            if path.is_dir() and not path.is_symlink():
                for weights in path.glob("*.safetensors"):  # written by native code, out of the probe's sight
                    self._move(weights, number)
                with contextlib.suppress(OSError):
                    path.rmdir()  # only if it is empty
            elif path.is_file():
                self._move(path, number)
        return is_first

    def _move(self, path: Path, number: int) -> None:
        name = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        target = self._kept / f"run-{number}" / name.relative_to(name.anchor)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
        self._moved[str(name)] = None
