"""Turns the alias on in a child process, whose Python finds this folder on PYTHONPATH as it starts."""

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))


def _activate() -> None:
    # By location: importing it as shim.alias.finder would import torch into every child.
    spec = importlib.util.spec_from_file_location("_shim_alias", os.path.join(os.path.dirname(_HERE), "finder.py"))
    assert spec is not None and spec.loader is not None
    finder = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(finder)
    finder.activate()


def _run_the_sitecustomize_that_this_one_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    this = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize") is None:
        sys.modules["sitecustomize"] = this
    else:
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    _activate()
    _run_the_sitecustomize_that_this_one_hides()
