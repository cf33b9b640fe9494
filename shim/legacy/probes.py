"""Tells a library that needs an old name from one that only asks whether it exists.

A library that asks works today, and would take the answer as a sign of an old release. So it hears "no".
"""

from __future__ import annotations

import functools

from . import callers

_PLAIN_USES = {"LOAD_ATTR", "LOAD_METHOD", "IMPORT_NAME", "IMPORT_FROM"}
_CATCHING = {"AttributeError", "ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def is_probe() -> bool:
    """Whether a library is asking with `hasattr` or its kin, or inside a `try` that handles the name's absence."""
    frame = callers.asker()
    if not callers.is_library(frame):
        return False
    import opcode

    # Python 3.10 may still point at the prefix of an instruction.
    running = next(code for code in frame.f_code.co_code[frame.f_lasti :: 2] if code != opcode.EXTENDED_ARG)
    if opcode.opname[running] not in _PLAIN_USES:
        return True
    return frame.f_lineno in _guarded_lines(frame.f_code.co_filename)


@functools.cache
def _guarded_lines(path: str) -> set[int]:
    """The lines of a file that have a fallback. A handler that ends by raising is none."""
    import ast
    import linecache
    import warnings

    def catches(kinds: ast.AST | None) -> bool:
        return kinds is None or any(getattr(node, "id", None) in _CATCHING for node in ast.walk(kinds))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about old escape sequences, which the import has reported
        tree = ast.parse("".join(linecache.getlines(path)))
    lines: set[int] = set()
    for node in ast.walk(tree):  # outer nodes come first
        if isinstance(node, ast.Try):
            is_guard = any(catches(each.type) and not isinstance(each.body[-1], ast.Raise) for each in node.handlers)
        elif isinstance(node, ast.With):
            is_guard = any("suppress" in ast.unparse(item) and catches(item) for item in node.items)
        elif isinstance(node, ast.FunctionDef):  # its body runs later, outside any `try` around the `def`
            lines.difference_update(range(node.body[0].lineno, (node.end_lineno or 0) + 1))
            continue
        else:
            continue
        if is_guard:
            lines.update(range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1))
    return lines
