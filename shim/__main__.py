"""The command line: ``python -m shim info`` and ``python -m shim run``."""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
from typing import NoReturn

from shim import alias, kernels
from shim.core import policy


def _level(name: str) -> str:
    try:
        return policy.level(name).level
    except policy.OptionError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _interpreter_options() -> list[str]:
    """What stood between ``python`` and ``-m shim``, such as -u or -W error. Python also takes ``-umshim``."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    if words[-1:] == ["shim"]:
        words[-2:] = ["".join(words[-2:])]
    joined = re.fullmatch(r"-(\w*)mshim", words[-1]) if words else None
    if joined is None:
        return []
    return words[:-1] + ([f"-{joined[1]}"] if joined[1] else [])


def _become(command: list[str]) -> NoReturn:
    """Replace this process, so that the status, signals and tracebacks are the script's own.

    The script also starts without torch imported, so the environment variables that it sets first take effect.
    """
    if os.name == "nt":  # where exec returns to the shell at once
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shim", allow_abbrev=False)
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("info", help="say which kernels are in use, and why")
    run = actions.add_parser(
        "run",
        help="run a script written for Apex, unedited",
        description="Run a script or module with apex, amp_C and apex_C served by shim, in its child processes too.",
        usage="%(prog)s [-h] [--opt-level LEVEL] [--diagnose] (SCRIPT | -m MODULE) [ARGS ...]",
        prog="python -m shim run",
        allow_abbrev=False,
    )
    levels = ", ".join(policy.LEVELS)
    run.add_argument("--opt-level", type=_level, metavar="LEVEL", help=f"override the script's level: {levels}")
    run.add_argument("--diagnose", action="store_true", help="explain where overflows come from")
    run.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    run.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="ARGS", help="the script or module, and its arguments"
    )
    options = parser.parse_args()

    if options.action == "info":
        print(kernels.describe())
        return
    if options.command in ([], ["--"]):
        run.error("name a script, or a module after -m.")
    if options.command[0] == "torchrun" and not os.path.exists("torchrun"):
        run.error("torchrun is no script. Write -m torch.distributed.run in its place.")
    if sys.flags.ignore_environment or sys.flags.no_site:
        run.error("the alias can't start under python -E, -I or -S. Drop that option, or call shim.install().")
    if options.opt_level:
        os.environ["SHIM_OPT_LEVEL"] = options.opt_level
    if options.diagnose:
        os.environ["SHIM_DIAGNOSE"] = "1"
    alias.install()
    _become([sys.executable, *_interpreter_options(), *(["-m"] if options.module else []), *options.command])


if __name__ == "__main__":
    main()
