"""Writes the pages that are made from the code: `python -m docs.generate`."""

from __future__ import annotations

import importlib
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

import shim
from docs import rule_tables
from shim.core import patching

DOCS = Path(__file__).parent
#: Every public function is in one of these.
SECTIONS = {
    "Setting up": ["initialize", "keep_float32", "restore", "install", "init", "fuse_stock_optimizers"],
    "The training loop": ["scale_loss", "grad", "clip_grad_norm_", "status"],
    "Master weights": ["master_params", "named_master_params", "weights_to_masters", "masters_to_weights"],
    "Checkpoints": ["state_dict", "load_state_dict", "to_grad_scaler_state"],
    "Speed": ["speed_up", "capture"],
    "Finding faults": ["diagnose"],
    "Casts": [
        "disable_casts",
        *(f"{kind}_function" for kind in ("half", "float", "promote")),
        *(f"register_{kind}_function" for kind in ("half", "float", "promote")),
    ],
    "Optimizers": [f"optimizers.Fused{name}" for name in ("SGD", "Adam", "LAMB", "NovoGrad", "Adagrad")],
}


def find(name: str) -> Any:
    found = shim
    for part in name.split("."):
        found = getattr(found, part)
    return found


def signature(name: str) -> str:
    parameters = inspect.signature(find(name)).parameters.values()
    listed = ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)
    return textwrap.fill(f"amp.{name}({listed})", 110, subsequent_indent="    ", break_long_words=False)


def arguments(text: str) -> dict[str, str]:
    """The entries of a docstring's `Args:` section."""
    section = re.search(r"^Args:\n((?: .*\n?)+)", text, re.M)
    entries = re.findall(r"^ {4}([*\w]+): (.*(?:\n {8}.*)*)", section[1] if section else "", re.M)
    return {name: " ".join(meaning.split()) for name, meaning in entries}


def entry(name: str) -> str:
    text = inspect.getdoc(find(name)) or ""
    rows = [f"| `{each}` | {meaning} |".replace("||", r"\|\|") for each, meaning in arguments(text).items()]
    table = "\n".join(["| argument | meaning |", "|---|---|", *rows, ""])
    text = re.sub(r"^Args:\n(?: .*\n?)+", lambda _: table, text, flags=re.M)
    text = re.sub(r"^(Returns|Raises):\n {4}", r"\1: ", text, flags=re.M)
    return f"### `{name}`\n\n```text\n{signature(name)}\n```\n\n{text.strip()}\n"


def api() -> str:
    parts = [
        "# API reference\n\nMade from the docstrings by `python -m docs.generate`. All names are under `import shim as "
        "amp`.\n[Apex's names](apex-names.md) lists the other modules, and [Checking a script](check.md) has "
        "`shim.check`.\n"
    ]
    for title, names in SECTIONS.items():
        parts += [f"## {title}\n", *map(entry, names)]
    return "\n".join(parts)


def settings() -> str:
    """The page as it is, with its table of changes to torch made afresh."""
    for path in Path(shim.__file__).parent.rglob("*.py"):
        if "patching.row(" in path.read_text():  # a row enters the table when its module is imported
            module = path.relative_to(Path(shim.__file__).parents[1]).with_suffix("")
            importlib.import_module(".".join(module.parts).removesuffix(".__init__"))
    page = (DOCS / "settings.md").read_text()
    return re.sub(r"^\| what changes \|.*\n(?:\|.*\n)+", lambda _: patching.as_markdown() + "\n", page, flags=re.M)


PAGES = {"api.md": api, "old-scripts.md": rule_tables.page, "settings.md": settings}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (DOCS / page).write_text(make())
