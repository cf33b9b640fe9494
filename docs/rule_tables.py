"""The tables of old-scripts.md, made from the rules."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path

from shim.legacy.hints import HINTS
from shim.legacy.importing import LIBRARIES, rules_of
from shim.legacy.rule import Call, Change, Rule

_ANOTHER_NAME = re.compile(r"`[\w.-]+`")


def _table(header: str, rows: list[tuple[str, ...]]) -> str:
    lines = [header.split(", "), ["---"] * len(rows[0]), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _rows(rules: list[Rule], library: str) -> list[tuple[str, ...]]:
    """Rules with the same release and text share a row, and so do the plain renames of a release."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for rule in rules:
        name = f"`{rule.dotted.removeprefix(f'{library}.').removesuffix('.__init__')}`"
        if not isinstance(rule, Call) and _ANOTHER_NAME.fullmatch(rule.what):
            groups[rule.since, "today's name, in brackets"].append(f"{name} ({rule.what.replace(f'`{library}.', '`')})")
        else:
            groups[rule.since, rule.what].append(name)
    return [(", ".join(names), since, what) for (since, what), names in groups.items()]


def _restored(library: str) -> str:
    rules = [rule for rule in rules_of(library) if not isinstance(rule, Change)]
    return f"### {library}\n\n{_table('name, gone by, what comes back', _rows(rules, library))}"


def page() -> str:
    """The page as it is, with what stands between its marks made afresh."""
    changes: list[Rule] = [rule for rule in rules_of("torch") if isinstance(rule, Change)]
    parts = {
        "changes": _table("call, before, old result", _rows(changes, "torch")),
        "hints": _table("in the script, cause and remedy", [(name, hint) for _, name, hint in HINTS]),
        "rules": "\n".join(map(_restored, ["python", *LIBRARIES])),
    }
    text = (Path(__file__).parent / "old-scripts.md").read_text()
    return re.sub(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", lambda m: f"{m[1]}\n{parts[m[2]]}\n{m[3]}", text, flags=re.S)
