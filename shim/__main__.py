"""The command line: ``shim``, or ``python -m shim``."""

from __future__ import annotations

import argparse
import difflib
import importlib
import os
import re
import signal
import subprocess
import sys
from typing import NoReturn

import shim
from shim import idle_flags, launch
from shim.launch import flags

_OF_CHECK = ("--levels", "--steps", "--report")
_AFTER_NAME = "A script's options go after its name, and Python's after `python`."


def _become(launched: launch.Launch, watched: list[str]) -> NoReturn:
    """Replace this process, so that the status, signals and tracebacks are the command's own."""
    if os.name == "nt":  # where exec returns to the shell at once
        sys.exit(subprocess.call(launched.command, env=launched.environment))
    if watched:
        idle_flags.watch(watched, launched.environment)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a shell's pipelines would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execve(launched.command[0], launched.command, launched.environment)
    except OSError as error:
        raise launch.UsageError(
            f"can't start {launched.command[0]}: {error.strerror}. If it is a script, name its interpreter before it."
        ) from None


def _run(options: argparse.Namespace) -> None:
    _become(launch.prepare(options), [flag for flag in flags.given(options) if flag in flags.NEED_INITIALIZE])


def _info(options: argparse.Namespace) -> None:
    print(importlib.import_module("shim.kernels").describe())


def _unknown(word: str, parser: argparse.ArgumentParser) -> str:
    name = word.partition("=")[0]
    known = re.findall(r"^ +(--[\w-]+)", parser.format_help(), re.MULTILINE)
    near = [flag for flag in known if len(name) > 3 and flag.startswith(name)]
    near += difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.75)
    if name in _OF_CHECK:
        return f"{name} is an option of shim check. {_AFTER_NAME}"
    # --fp16 is one letter from --bf16, and is the script's own.
    guess = f" Did you mean {near[0]}?" if near and name != "--fp16" else ""
    return f"unknown option {name}.{guess} {_AFTER_NAME}"


def main() -> None:
    if shim._refusal:  # the import has said why
        sys.exit(1)
    words = sys.argv[1:]
    program = "shim" if os.path.basename(sys.argv[0]) in ("shim", "shim.exe") else "python -m shim"
    parser = argparse.ArgumentParser(prog=program, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"shim {shim.__version__}")
    actions = parser.add_subparsers(dest="action", required=True)
    actions.add_parser("info", help="say which kernels are in use, and why").set_defaults(act=_info)
    run = actions.add_parser(
        "run",
        help="run a script written for Apex, unedited",
        description="Run any command with apex, amp_C and apex_C served by shim in all of its Python processes.",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE | PROGRAM) [ARGS ...]",
        allow_abbrev=False,
    )
    launch.add_arguments(run)
    run.set_defaults(act=_run)
    check = actions.add_parser("check", help="compare a script's first steps with float32", allow_abbrev=False)
    if words[:1] == ["check"]:  # only then, since it needs torch
        checker = importlib.import_module("shim.check.cli")
        checker.add_arguments(check)
        check.set_defaults(act=lambda options: sys.exit(checker.main(options)))

    if words and words[0] not in (*actions.choices, "-h", "--help", "--version"):
        parser.error(
            f"invalid choice {words[0]!r}: the first word is one of {', '.join(actions.choices)}. "
            f"To run a script, write: {program} run [OPTIONS] SCRIPT"
        )
    options, unknown = parser.parse_known_args(words)
    chosen = actions.choices[options.action]
    if unknown:
        chosen.error(_unknown(unknown[0], chosen))
    try:
        options.act(options)
    except launch.UsageError as error:
        chosen.error(str(error))


if __name__ == "__main__":
    main()
