"""Runs a measurement as after an install without a compiler. `use("plain")` keeps the extension's list chores."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any


def _hide() -> None:
    """This module imports nothing of shim's, so that this runs first."""
    sys.modules["_shim_kernels"] = None  # type: ignore[assignment]


def call(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, in a new process in which the extension can't be imported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hide) as process:
        return process.submit(function, *args).result()
