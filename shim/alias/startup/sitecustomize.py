"""Turns the alias on in a child process, whose Python finds this folder on its path as it starts.

A shell script may start any Python for a side job, so this file has no syntax that an old one would refuse.
"""

import importlib
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))

if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]

    if sys.version_info >= (3, 10):  # noqa: UP036
        # shim's folder under another name: importing shim.alias would import torch into every child.
        _package = sys.modules["_shim_startup"] = type(sys)("_shim_startup")
        _package.__path__ = [os.path.dirname(os.path.dirname(_HERE))]
        importlib.import_module("_shim_startup.alias").activate()

    _this = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")  # the one that this one hides
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
        sys.modules["sitecustomize"] = _this

    if "SHIM_CHECK" in os.environ and "_shim_startup" in sys.modules:
        importlib.import_module("_shim_startup.alias.finder").import_shim()
        importlib.import_module("shim.check.probe").start()
