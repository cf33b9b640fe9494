"""`imp`, as scripts use it to load a model or a configuration from a source file."""

from __future__ import annotations

import importlib.util
import os
import sys
from importlib import reload  # noqa: F401
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

PY_SOURCE, C_EXTENSION, PKG_DIRECTORY = 1, 3, 5
new_module = ModuleType


def _run(name: str, path: str, loader: Any) -> ModuleType:
    spec: Any = importlib.util.spec_from_file_location(name, path, loader=loader)
    module = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    module.__file__ = path
    spec.loader.exec_module(module)
    return module


def load_source(name: str, pathname: str, file: Any = None) -> ModuleType:
    return _run(name, pathname, SourceFileLoader(name, pathname))


def find_module(name: str, path: Any = None) -> tuple[Any, str, tuple[str, str, int]]:
    spec = PathFinder.find_spec(name, path)
    if spec is None or spec.origin is None:
        raise ImportError(f"No module named {name!r}", name=name)
    if spec.submodule_search_locations:
        return None, os.path.dirname(spec.origin), ("", "", PKG_DIRECTORY)
    suffix = os.path.splitext(spec.origin)[1]
    mode, kind = ("r", PY_SOURCE) if suffix == ".py" else ("rb", C_EXTENSION)
    return open(spec.origin, mode), spec.origin, (suffix, mode, kind)


def load_module(name: str, file: Any, filename: str, details: tuple[str, str, int]) -> ModuleType:
    if details[2] == PY_SOURCE:
        return load_source(name, filename)
    return _run(name, os.path.join(filename, "__init__.py") if details[2] == PKG_DIRECTORY else filename, None)
