"""Every change that shim makes to torch, as one table. Each row can be applied and undone by itself.

A row is declared beside the code that needs it:

    @patching.row("`Tensor.cpu`", when="O1, O4", why="A half GPU tensor arrives in float32.")
    def float_on_host(undo: ExitStack) -> None:
        replace(undo, Tensor, "cpu", ...)  # or anything else, with its reverse given to `undo.callback`

    float_on_host.apply()
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from shim.core.replacing import replace, replace_body

__all__ = ["Patch", "applied", "as_markdown", "lock", "replace", "replace_body", "row", "table", "undo_all"]

lock = threading.RLock()


@dataclass(frozen=True, eq=False)
class Patch:
    """One row of the table. Its three texts are Markdown, for the manual."""

    name: str  #: what changes
    when: str
    why: str
    install: Callable[..., None]  #: makes the change, and gives its reverse to the `ExitStack` that comes first

    @property
    def is_applied(self) -> bool:
        return self in applied

    def apply(self, *arguments: Any) -> None:
        """Make the change, unless it is in force. If that fails, nothing of it stays."""
        with lock, ExitStack() as undo:
            if not self.is_applied:
                self.install(undo, *arguments)
                applied[self] = undo.pop_all()

    def undo(self) -> None:
        """Take the change back, if it is in force. What another library has patched since stays."""
        with lock:
            if self.is_applied:
                applied.pop(self).close()


table: list[Patch] = []
applied: dict[Patch, ExitStack] = {}  #: oldest first


def row(name: str, *, when: str, why: str) -> Callable[[Callable[..., None]], Patch]:
    """Enter the decorated function in the table, as the `install` of a new row."""

    def declare(install: Callable[..., None]) -> Patch:
        table.append(Patch(name, when, why, install))
        return table[-1]

    return declare


def undo_all() -> None:
    """Put torch back as it was."""
    with lock:
        for patch in reversed(list(applied)):
            patch.undo()


def as_markdown() -> str:
    """The table, as the manual shows it."""
    rows = [f"| {patch.name} | {patch.when} | {patch.why} |" for patch in sorted(table, key=attrgetter("when", "name"))]
    return "\n".join(["| what changes | when | why |", "|---|---|---|", *rows])
