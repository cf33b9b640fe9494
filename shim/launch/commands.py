"""Which program runs the user's words: this Python, a script's own interpreter, or a program on PATH."""

from __future__ import annotations

import difflib
import os
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

#: Python's leading options as far as one that makes it ignore the start-up folder on PYTHONPATH.
_ISOLATING = re.compile(r"(?:-[^\WcmWX]+ |-[^\Wcm]*[WX] ?\S+ )*-[^\WcmWX]*[EIS]")


class UsageError(ValueError):
    """A command line that can't run. The message names the cause and the remedy."""


def split_assignments(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The variables that lead a command, as in ``CUDA_VISIBLE_DEVICES=0 python train.py``, and the rest of it."""
    words = words[1:] if words[:1] == ["--"] else list(words)
    assigned = {}
    while words and re.match(r"[A-Za-z_]\w*=", words[0]) and not os.path.exists(words[0]):
        name, _, assigned[name] = words.pop(0).partition("=")
    return assigned, words


def offer_this_python(environment: dict[str, str]) -> None:
    """Make ``python`` and ``torchrun`` those beside this interpreter, where its environment was not activated."""
    folder, path = os.path.dirname(sys.executable), environment.get("PATH") or os.defpath
    environment["PATH"] = path if folder in path.split(os.pathsep) else os.pathsep.join([folder, path])


def resolve(words: list[str], module: bool, path: str) -> list[str]:
    """The command for `words`, with its program found. A file at hand comes before a program on `path`."""
    if not words:
        raise UsageError("name a script, a module after -m, or a command.")
    first, *arguments = words
    if module:
        return [*_this_python(), "-m", *words]
    if os.path.isfile(first) and not _is_python(first):
        return [*_interpreter(Path(first), path), first, *arguments]
    if first == "-" or os.path.isfile(os.path.join(first, "__main__.py")) or Path(first).is_fifo():
        return [*_this_python(), *words]
    program = shutil.which(first, path=path)
    if program is None:
        raise UsageError(_not_found(first, path))
    if _is_python(program):
        _refuse_isolation(arguments)
    return [program, *arguments]


def _is_python(program: str) -> bool:
    return re.fullmatch(r"python[\d.]*t?(\.exe)?", os.path.basename(program)) is not None


def _refuse_isolation(options: list[str]) -> None:
    if _ISOLATING.match(" ".join(options)):
        raise UsageError("the alias can't start under python -E, -I or -S. Drop that option, or call shim.install().")


def _this_python() -> list[str]:
    """With what stood between ``python`` and ``-m shim``, such as -u or -W error. Python also takes ``-umshim``."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if words[-1:] == ["shim"]:
        words[-2:] = ["".join(words[-2:])]
    joined = re.fullmatch(r"-(\w*)mshim", words[-1]) if words else None
    options = words[:-1] + ([f"-{joined[1]}"] if joined[1] else []) if joined else []
    _refuse_isolation(options)
    return [sys.executable, *options]


def _interpreter(file: Path, path: str) -> list[str]:
    """What goes before a file's name. Scripts need no permission to execute, which downloads often lose."""
    if file.suffix in (".py", ".pyc", ".pyw"):
        return _this_python()
    try:
        with file.open("rb") as stream:
            head = stream.read(1024)
    except OSError as error:
        raise UsageError(f"can't read {file}: {error.strerror}.") from None
    line = os.fsdecode(head.partition(b"\n")[0]).removeprefix("\ufeff")
    if file.suffix == ".ipynb":
        raise UsageError(f"{file} is a notebook. Call shim.install() in its first cell, or use: shim run jupyter lab")
    if line.startswith("#!") and not any(map(_is_python, line[2:].split())):
        named = line[2:].split()
    elif file.suffix in (".sh", ".bash"):
        named = ["bash"]
    elif b"\0" in head and not zipfile.is_zipfile(file):
        if not os.access(file, os.X_OK):
            raise UsageError(f"{file} is no script, and is not executable. Name the script first, then its arguments.")
        return []
    else:
        return _this_python()
    interpreter = shutil.which(named[0], path=path) if named else None
    if interpreter is None:
        raise UsageError(f"{file} asks for the interpreter {' '.join(named)!r}, which is missing. Name one before it.")
    return [interpreter, *named[1:]]


def _not_found(word: str, path: str) -> str:
    if os.path.isdir(word):
        return f"{word} is a folder with no __main__.py. Name a script in it."
    if word.startswith(("\u2013", "\u2014")):
        return f"{word!r} starts with a typographic dash. Options start with two hyphens."
    if re.fullmatch(r"[Oo0][0-5],?", word):
        return f"{word!r} is an opt level, not a script. Write --opt-level O1, or for shim check, --levels O1,O2."
    start, space, _ = word.partition(" ")
    if space and (os.path.isfile(start) or shutil.which(start, path=path)):
        return f"{word!r} is a whole command in quotes. Drop the quotes, or write: bash -c {shlex.quote(word)}"
    folder, name = os.path.split(word)
    folders = [folder] if folder else [".", *path.split(os.pathsep)]
    names = {entry.name for place in folders for entry in Path(place).glob("*")}
    near = difflib.get_close_matches(name, names, n=1, cutoff=0.75)
    hint = f" Did you mean {os.path.join(folder, near[0])}?" if near else ""
    if not near and re.fullmatch(r"\w+(\.\w+)*", word) and not word.endswith((".py", ".sh")):
        hint = f" For a module, write -m {word}."
    return f"there is no file {word!r} in {os.getcwd()}, and no such program on PATH.{hint}"
