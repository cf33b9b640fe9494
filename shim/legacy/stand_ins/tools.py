"""Switches of torch's tools that became the name of a device."""

from __future__ import annotations

from typing import Any


def use_cuda(init: Any, *args: Any, use_cuda: bool, **kwargs: Any) -> Any:
    return init(*args, use_device="cuda" if use_cuda else None, **kwargs)


def for_cuda(function: Any, *, cuda: bool) -> Any:
    return function("cuda" if cuda else "cpu")
