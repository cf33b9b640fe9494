"""Starts a check's runs by forking a process that has imported torch. Importing it is most of a tiny script's time."""

import multiprocessing
import os
import runpy
import sys
from multiprocessing.connection import Connection

_CONTEXT = multiprocessing.get_context("forkserver")
#: One that is not installed is passed over.
_PRELOADED = ["torch", "torch._dynamo", "sklearn.datasets", "sklearn.model_selection", "catalyst.dl"]


def _become(words: list[str], environment: dict[str, str], folder: str, output: Connection) -> None:
    """What Python and shim's start-up file do for `python SCRIPT ARGS`."""
    import torch

    from shim import alias
    from shim.check import probe

    os.setsid()
    for descriptor in (1, 2):
        os.dup2(output.fileno(), descriptor)
    sys.stdout = sys.stderr = open(1, "w", buffering=1)  # noqa: SIM115
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.current_process()._identity = ()  # which the names of its workers derive from
    torch.set_num_threads(1)
    sys.argv, sys.path[0] = words, os.path.dirname(os.path.abspath(words[0]))
    alias.activate()
    probe.start()
    try:
        runpy.run_path(os.path.abspath(words[0]), run_name="__main__")
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.exit(1)


class Forked:
    """Stands in for `shim.check.processes.spawn` and the `Popen` that it gives."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        _CONTEXT.set_forkserver_preload([*_PRELOADED, "shim.check.probe", __name__])
        ours, theirs = _CONTEXT.Pipe(duplex=False)
        with ours, theirs:
            arguments = (command[1:], environment, os.getcwd(), theirs)
            self._process = _CONTEXT.Process(target=_become, args=arguments, name="MainProcess")
            self._process.start()
            self.stdout = open(os.dup(ours.fileno()), "rb")  # noqa: SIM115
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> None:
        self._process.join()
