"""Compiled kernels on disk. An entry is named by all that went into it and carries a checksum, so none needs a lock."""

from __future__ import annotations

import contextlib
import hashlib
import os
import uuid
from pathlib import Path

from shim.kernels.nvrtc import Binary

_CHECKSUM_SIZE = hashlib.sha256().digest_size


def general_folder() -> Path:
    """Where programs keep their caches."""
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"))


def folder() -> Path:
    return Path(os.path.expanduser(os.environ.get("SHIM_CACHE_DIR") or general_folder() / "shim"))


def entry_for(*inputs: object) -> Path:
    return folder() / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()}.kernel"


def _checksum(entry: Path, body: bytes) -> bytes:
    return hashlib.sha256(entry.name.encode() + body).digest()


def read(entry: Path) -> Binary | None:
    """None if the entry is missing or damaged."""
    try:
        stored = entry.read_bytes()
    except OSError:
        return None
    checksum, body = stored[:_CHECKSUM_SIZE], stored[_CHECKSUM_SIZE:]
    return Binary(*body.split(b"\0", 1)) if checksum == _checksum(entry, body) else None


def write(entry: Path, binary: Binary) -> None:
    """Other processes see the whole entry or none of it. Raises OSError if it can't be stored."""
    body, draft = b"\0".join(binary), entry.with_name(f"{uuid.uuid4().hex}.draft")
    entry.parent.mkdir(parents=True, exist_ok=True)
    try:
        draft.write_bytes(_checksum(entry, body) + body)
        draft.replace(entry)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
