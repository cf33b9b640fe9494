"""The options of a check, for the command line and the Python call alike."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable

from shim import launch
from shim.launch import flags

STEPS = 20
TIMEOUT = 600.0


def _levels(text: str) -> list[str]:
    parse = flags.FLAGS["--opt-level"][1]["type"]
    levels = [level for level in dict.fromkeys(map(parse, re.findall(r"[^,\s]+", text))) if level != "O0"]
    if not levels:
        raise argparse.ArgumentTypeError("name a level to compare with O0, as in O1,O2.")
    return levels


def _positive(kind: type, example: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if (number := kind(text)) > 0:
                return number
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not valid. Give a positive number, such as {example:g}.")

    return parse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The check's own options, then those of ``shim run``, and last the command."""
    add = parser.add_argument
    add("--levels", type=_levels, default=[], metavar="O1,O2", help="default: the script's own, and its bfloat16 twin")
    add("--steps", type=_positive(int, STEPS), default=STEPS, metavar="N", help="to compare (default %(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="for generators that the script does not seed")
    add(
        "--timeout",
        type=_positive(float, TIMEOUT),
        default=TIMEOUT,
        metavar="SECONDS",
        help="give up on a run that takes no step for so long (default %(default)g)",
    )
    launch.add_arguments(parser)
