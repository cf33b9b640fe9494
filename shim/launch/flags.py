"""The flags of ``shim run``. Each only sets an environment variable, so it reaches every process of the command."""

from __future__ import annotations

import argparse
from typing import Any

from shim import legacy
from shim.launch.commands import UsageError

#: The policy's table has these too, but importing it takes seconds.
LEVELS = ("O0", "O1", "O2", "O3", "O4", "O5")


def _level(text: str) -> str:
    name = f"O{text.strip().lstrip('Oo')}"
    if name in LEVELS:
        return name
    hint = f" A level starts with the letter O, not the number zero: write 'O{text[1:]}'."
    raise argparse.ArgumentTypeError(
        f"unknown level {text!r}. The choices are {', '.join(LEVELS)}.{hint if f'O{text[1:]}' in LEVELS else ''}"
    )


def _torch_version(text: str) -> str:
    try:
        legacy.parse_torch_version(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def _patterns(text: str) -> list[str]:
    patterns = [pattern.strip() for pattern in text.split(",") if pattern.strip()]
    if not patterns:
        raise argparse.ArgumentTypeError("the pattern is empty. Name a module, parameter or buffer, as in 'head.*'.")
    return patterns


#: Flag -> (the variable that it sets, its arguments for argparse). A flag with a `const` takes no value.
FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    "--opt-level": (
        "SHIM_OPT_LEVEL",
        dict(type=_level, metavar="LEVEL", help=f"override the script's level: {', '.join(LEVELS)}"),
    ),
    "--bf16": ("SHIM_BF16", dict(const="1", help="use bfloat16: O1 becomes O4, and O2 becomes O5")),
    "--keep-float32": (
        "SHIM_KEEP_FLOAT32",
        dict(action="extend", type=_patterns, metavar="PATTERN", help="keep the matching parts in float32; repeatable"),
    ),
    "--fast": ("SHIM_FAST", dict(const="1", help="run the model in the fastest way that a measurement finds")),
    "--diagnose": ("SHIM_DIAGNOSE", dict(const="1", help="explain where overflows come from")),
    "--torch": (
        "SHIM_LEGACY_TORCH",
        dict(type=_torch_version, metavar="VERSION", help="give the results of this old torch where today's differ"),
    ),
    "--trust-checkpoints": (
        "SHIM_TRUST_CHECKPOINTS",
        dict(const="1", help="let torch.load open any file, and so run any code that is in it"),
    ),
    "--no-legacy": ("SHIM_LEGACY", dict(const="0", help="restore nothing that torch, numpy and Python have removed")),
}

#: The flags that `amp.initialize` acts on.
NEED_INITIALIZE = ("--opt-level", "--bf16", "--keep-float32", "--fast", "--diagnose")

#: The flags that the legacy rules act on.
_NEED_LEGACY = ("--torch", "--trust-checkpoints")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Give a parser the flags, ``-m``, and the command as its last argument.

    Args:
        parser: Its other positional arguments must be there already.
    """
    for flag, (_, settings) in FLAGS.items():
        settings = {"action": "store_const", **settings} if "const" in settings else settings
        action = parser.add_argument(flag, **settings)
        if "_" in action.dest:  # as many scripts spell their own flags
            parser.add_argument(f"--{action.dest}", **{**settings, "help": argparse.SUPPRESS})
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="a script, module or program, and its arguments"
    )


def _as_text(value: str | list[str]) -> str:
    return value if isinstance(value, str) else ",".join(value)


def given(options: argparse.Namespace) -> dict[str, str]:
    """The flags that were given, each with its variable's value."""
    values = {flag: getattr(options, flag[2:].replace("-", "_"), None) for flag in FLAGS}
    return {flag: _as_text(value) for flag, value in values.items() if value}


def apply(options: argparse.Namespace, environment: dict[str, str]) -> None:
    """Set the flags' variables, and check the inherited ones, whose faults would show only once the script runs."""
    values = given(options)
    for flag, (variable, settings) in FLAGS.items():
        if flag in values:
            environment[variable] = values[flag]
        elif environment.get(variable) and "type" in settings:
            try:
                environment[variable] = _as_text(settings["type"](environment[variable]))
            except argparse.ArgumentTypeError as error:
                raise UsageError(f"{variable}: {error}") from None
    for flag in _NEED_LEGACY:
        if flag in values and environment.get("SHIM_LEGACY") == "0":
            raise UsageError(f"{flag} works through the rules that --no-legacy and SHIM_LEGACY=0 turn off. Drop one.")
