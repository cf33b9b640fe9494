"""Rewrite the tables of docs/benchmarks.md, and its chart, from benchmarks/results.json."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from . import report

KEPT = Path(__file__).with_name("results.json")
PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def filled(page: str, results: dict[str, Any]) -> str:
    """Each table follows a comment that names it."""
    tables = report.tables(results["suites"])
    return re.sub(r"(<!-- table: (\S+) -->\n\n)(\|.*\n)+", lambda found: f"{found[1]}{tables[found[2]]}\n", page)


if __name__ == "__main__":
    from . import chart

    kept = json.loads(KEPT.read_text())
    PAGE.write_text(filled(PAGE.read_text(), kept))
    chart.draw(kept, PAGE.with_suffix(".svg"))
