"""``python -m shim check``."""

from __future__ import annotations

import argparse
import signal
import sys
import traceback
from pathlib import Path

from shim import launch
from shim.check import options
from shim.check.plan import run_check
from shim.check.report import UNCHECKED


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] (SCRIPT | -m MODULE | PROGRAM) [ARGS ...]"
    parser.description = (
        "Run a script's first steps in float32 and in mixed precision, and say whether they agree. "
        "The exit status is 0 for safe, 1 for a fault, and 2 where it could not check."
    )
    parser.add_argument("--report", type=Path, metavar="DIR", help="write report.json and report.html there")
    options.add_arguments(parser)


def main(arguments: argparse.Namespace) -> int:
    if arguments.report:
        launch.prepare(arguments)
        try:
            arguments.report.expanduser().mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise launch.UsageError(
                f"--report needs a folder, and can't make {arguments.report}: {error.strerror}."
            ) from None
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that the current run is ended too
        signal.signal(number, lambda number, frame: sys.exit(128 + number))
    try:
        report = run_check(arguments, lambda line: print(line, flush=True))
        print(f"\n{report}")
        if arguments.report:
            report.write(arguments.report.expanduser())
            print(f"\nThe full report: {arguments.report / 'report.html'}")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except launch.UsageError:
        raise
    except Exception:  # Python's own status for this would mean a fault
        traceback.print_exc()
        return UNCHECKED
    return report.status
