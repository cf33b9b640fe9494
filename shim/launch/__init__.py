"""From the words after ``shim run`` to a command and its environment. Nothing here imports torch."""

from __future__ import annotations

import argparse
import os
from typing import NamedTuple

from shim import alias
from shim.launch import commands, flags
from shim.launch.commands import UsageError
from shim.launch.flags import add_arguments

__all__ = ["Launch", "UsageError", "add_arguments", "prepare"]


class Launch(NamedTuple):
    """What `subprocess.run` or `os.execve` needs."""

    command: list[str]  #: starts with the path of a program
    environment: dict[str, str]


def prepare(options: argparse.Namespace) -> Launch:
    """Check the command and the flags, and raise UsageError for bad ones. This process is left as it is.

    Args:
        options: From a parser that `add_arguments` has filled.
    """
    assigned, words = commands.split_assignments(options.command)
    environment = {**os.environ, **assigned}
    flags.apply(options, environment)
    alias.pass_on(environment)
    commands.offer_this_python(environment)
    return Launch(commands.resolve(words, options.module, environment["PATH"]), environment)
