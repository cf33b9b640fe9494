"""Says once, as the run ends, which rules it used and where.

Ranks and data-loader workers add their lines to one temporary file. The Python process that started them prints it.
"""

from __future__ import annotations

import atexit
import os
import sys

from . import callers

_RUN = "SHIM_LEGACY_RUN"  # the process that prints, and a random word for the file's name
_noted: set[str] = set()
_run = ""


def start() -> None:
    global _run
    _run = os.environ.get(_RUN, "")
    if not _has_other_leader():
        _run = os.environ[_RUN] = f"{os.getpid()}-{os.urandom(8).hex()}"
    atexit.register(_print)


def _has_other_leader() -> bool:
    """The launcher's process may have become a shell since, which prints nothing."""
    pid = _run.partition("-")[0]
    if not pid.isdecimal() or int(pid) == os.getpid() or not os.path.exists(f"/proc/{pid}/exe"):
        return False
    try:
        return os.path.samefile(f"/proc/{pid}/exe", "/proc/self/exe")
    except OSError:  # it has ended, or this system has no /proc
        return False


def _path() -> str:
    return os.path.join(os.environ.get("TMPDIR") or os.environ.get("TEMP") or "/tmp", f"shim-rules-{_run}")


def note(rule: str) -> None:
    """Record the first use of a rule in this process."""
    if rule in _noted or "SHIM_CHECK" in os.environ:  # the check stops its runs, so none would remove the file
        return
    _noted.add(rule)
    place = callers.place()
    try:
        with open(_path(), "a", encoding="utf-8", errors="replace") as file:
            file.write(f"{rule}\t{place}\n")
    except OSError:  # a full or read-only disk must not stop the script
        print(f"shim: restored {rule} at {place}", file=sys.stderr)


def _print() -> None:
    if _has_other_leader() or not os.path.exists(_path()):
        return
    places: dict[str, str] = {}
    with open(_path(), encoding="utf-8") as file:
        for line in file:
            rule, _, place = line.rstrip("\n").partition("\t")
            places.setdefault(rule, place)
    os.remove(_path())
    lines = "".join(f"  {rule}  at {place}\n" for rule, place in places.items())
    sys.stderr.write(f"shim: this run used rules for old scripts (--no-legacy turns them off):\n{lines}")
