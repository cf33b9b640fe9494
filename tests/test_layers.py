"""Imports point down the layers of docs/architecture.md, and form no cycle."""

import ast
import graphlib
from pathlib import Path

import pytest

import shim

PACKAGE = Path(shim.__file__).parent
#: Lowest first. A module is in the layer of the longest name that it starts with.
LAYERS = [
    ("kernels", "torch_private"),
    ("core",),
    ("core.casts", "core.nested", "core.scaling", "core.weights"),
    ("core.model", "core.grads", "core.update", "core.replicas", "core.forward", "core.checkpoints"),
    ("core.loop",),
    ("advice", "graphs", "diagnosis"),
    ("",),
    ("check", "catalyst", "launch", "__main__"),
]


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix("__init__").rstrip(".")


MODULES = {name_of(path): path for path in PACKAGE.rglob("*.py")}


def layer_of(module):
    homes = [(len(name), layer) for layer, names in enumerate(LAYERS) for name in names if is_in(module, name)]
    return max(homes)[1]


def is_in(module, package):
    return not package or f"{module}.".startswith(f"{package}.")


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.removeprefix("shim.") for alias in node.names if alias.name.startswith("shim."))
        elif isinstance(node, ast.ImportFrom) and is_in(node.module, "shim"):
            source = node.module.removeprefix("shim").lstrip(".")
            parts = (f"{source}.{alias.name}".lstrip(".") for alias in node.names)
            yield from (part if part in MODULES else source for part in parts)


TREES = {module: ast.parse(path.read_text()) for module, path in MODULES.items()}


def test_no_module_imports_from_a_higher_layer():
    below_api = (module for module in MODULES if layer_of(module) < LAYERS.index(("",)))
    uses = [(module, used) for module in below_api for used in imports(ast.walk(TREES[module]))]
    assert ("core.loop.step", "core.loop.update") in uses
    assert [(module, used) for module, used in uses if layer_of(used) > layer_of(module)] == []


def test_imports_form_no_cycle():
    graph = {module: set(imports(tree.body)) - {module} for module, tree in TREES.items()}
    try:
        order = list(graphlib.TopologicalSorter(graph).static_order())
    except graphlib.CycleError as error:
        pytest.fail(" -> ".join(error.args[1]))
    assert order.index("core.events") < order.index("core.loop.backward") < order.index("training")
