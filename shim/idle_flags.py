"""Says, once a command has ended, that its flags had no effect because nothing called `initialize`.

No process of the command can know that: any of them may be a launcher or a worker whose sibling trains. So a small
watcher listens on a named pipe. It leaves at the first call that it hears of, and speaks if the pipe closes before one.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile

#: The watchers' pipes. There are several where one ``shim run`` starts another.
_VARIABLE = "SHIM_WATCHERS"
_ENABLED, _DISABLED = b"1", b"0"


@functools.cache
def note_initialize(enabled: bool) -> None:
    """Tell the watchers, if there are any, that this process has called `initialize`."""
    for path in filter(None, os.environ.get(_VARIABLE, "").split(os.pathsep)):
        with contextlib.suppress(OSError):  # the watcher has heard from another process, and left
            pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            with open(pipe, "wb", buffering=0) as stream:
                stream.write(_ENABLED if enabled else _DISABLED)


def watch(flags: list[str], environment: dict[str, str]) -> None:
    """Start a watcher for the command that this process is about to become, and name it in `environment`."""
    path = os.path.join(tempfile.mkdtemp(prefix="shim-"), "initialize")
    os.mkfifo(path, 0o600)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    writer = os.open(path, os.O_WRONLY)
    if (child := os.fork()) == 0:
        try:
            # A session of its own spares it Ctrl-C, and the second fork keeps it out of the script's `os.wait`.
            os.setsid()
            if os.fork() == 0:
                os.close(writer)
                _listen(reader, path, flags)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    os.close(reader)
    # The pipe stays open while the command lives, or a job that its shell left in the background.
    os.set_inheritable(writer, True)
    environment[_VARIABLE] = os.pathsep.join(filter(None, [environment.get(_VARIABLE), path]))


def _listen(reader: int, path: str, flags: list[str]) -> None:
    os.set_blocking(reader, True)
    heard = b""
    while _ENABLED not in heard and (more := os.read(reader, 256)):
        heard += more
    if _ENABLED not in heard:
        cause = (
            "amp.initialize was only called with enabled=False"
            if heard
            else "the command ended with no call of amp.initialize on this machine"
        )
        print(
            f"shim: {' and '.join(flags)} had no effect: {cause}. "
            "If the script did not stop early, it may use Apex only with an option of its own, such as --fp16.",
            file=sys.stderr,
            flush=True,
        )
    os.unlink(path)
    os.rmdir(os.path.dirname(path))
