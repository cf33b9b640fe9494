"""PyYAML, since 5.1."""

from __future__ import annotations

from typing import Any

from ..rule import Call, Rule, resolve


def _full_loader(load: Any, stream: Any) -> Any:
    """The default of 5.1 to 5.4. It runs no code of the file's choosing."""
    return load(stream, resolve("yaml:FullLoader"))


RULES: list[Rule] = [
    Call("yaml:load", "6.0", "no `Loader`", _full_loader),
    Call("yaml:load_all", "6.0", "no `Loader`", _full_loader),
]
