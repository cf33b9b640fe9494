"""The choices of earlier runs, one small file each. Losing them costs only the time to choose again."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from pathlib import Path

from shim.graphs.choosing import Way
from shim.kernels import cache


def _path(fingerprint: str) -> Path:
    return cache.folder() / "fast" / f"{fingerprint}.json"


def recall(fingerprint: str) -> Way | None:
    try:
        return Way(**json.loads(_path(fingerprint).read_text()))
    except (OSError, ValueError, TypeError):  # none yet, or another process is writing it
        return None


def remember(fingerprint: str, way: Way) -> None:
    with contextlib.suppress(OSError):
        _path(fingerprint).parent.mkdir(parents=True, exist_ok=True)
        _path(fingerprint).write_text(json.dumps(dataclasses.asdict(way)))
