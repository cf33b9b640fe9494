"""Finding and quoting lines of the script."""

from __future__ import annotations

import linecache
import os
import re
from collections.abc import Sequence

from shim.check.trace import Line

_REACH = 12  # lines


def code(line: Line) -> str:
    return linecache.getline(*line).partition("#")[0].strip()


def mentions_before(line: Line, text: str) -> bool:
    """Whether `text` is in this line, or in those that lead up to it."""
    return any(text in code(Line(line.file, line.number - back)) for back in range(_REACH))


def nearest(pattern: str, anchor: Line, files: Sequence[str]) -> Line | None:
    candidates = (
        Line(file, number + 1)
        for file in dict.fromkeys([anchor.file, *files])
        for number in range(len(linecache.getlines(file)))
    )
    matches = [line for line in candidates if re.search(pattern, code(line))]
    return min(matches, key=lambda line: (line.file != anchor.file, abs(line.number - anchor.number)), default=None)


def quote(line: Line) -> str:
    path = os.path.relpath(line.file)
    return f"{line.file if path.startswith('..') else path}:{line.number}: {linecache.getline(*line).strip()}"
