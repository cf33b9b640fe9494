"""Runs the cases, and prints their values as JSON. It also runs on Python 3.6, to record what old releases give.

A line of `cases/LIBRARY.txt` is "SOURCE | CODE". The code ends in an expression, and «a,b» repeats it for a and for b.
SOURCE names the release that its value was recorded from. To record, with that release installed:

    python tests/legacy/evaluate.py --record SOURCE LIBRARY
"""

import ast
import enum
import json
import re
import sys
import warnings
from pathlib import Path

CASES = Path(__file__).parent / "cases"


def expand(code):
    found = re.search("«(.*?)»", code)
    if not found:
        return [code]
    return [
        each
        for word in found.group(1).split(",")
        for each in expand(code[: found.start()] + word + code[found.end() :])
    ]


def read(library):
    """The code that runs before each case, and the cases as (source, code)."""
    setup, _, lines = (CASES / (library + ".txt")).read_text("utf-8").partition("\n---\n")
    rows = [line.split(" | ", 1) for line in lines.splitlines() if line]
    return setup, [(source, each) for source, code in rows for each in expand(code)]


def known(library):
    path = CASES / (library + ".json")
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def plain(value):
    if isinstance(value, type):
        return value.__name__
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if hasattr(value, "dtype"):
        dtype = str(value.dtype).replace("torch.", "")
        # A comparison gave uint8 until torch 1.2.
        return {"dtype": "mask" if dtype in ("bool", "uint8") else dtype, "values": plain(value.tolist())}
    if isinstance(value, dict):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if isinstance(value, float):
        return float(format(value, ".7g")) if abs(value) < float("inf") else repr(value)
    return int(value) if isinstance(value, int) else value if value is None or isinstance(value, str) else repr(value)


def evaluate(setup, code):
    names = {"__name__": "__main__"}
    exec(setup, names)
    tree = ast.parse(code)
    last = ast.Expression(tree.body.pop().value)
    exec(compile(tree, "<case>", "exec"), names)
    return plain(eval(compile(last, "<case>", "eval"), names))


def record(wanted, library):
    setup, cases = read(library)
    values = known(library)
    values.update({code: evaluate(setup, code) for source, code in cases if source == wanted})
    lines = [json.dumps(code) + ": " + json.dumps(values[code]) for _, code in cases if code in values]
    (CASES / (library + ".json")).write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def report(libraries):
    values = {}
    for library in libraries:
        setup, cases = read(library)
        for _, code in cases:
            try:
                values[code] = evaluate(setup, code)
            except Exception as error:
                values[code] = {"raised": repr(error)}
    print("\n" + json.dumps(values))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    record(*sys.argv[2:]) if sys.argv[1] == "--record" else report(sys.argv[1:])
