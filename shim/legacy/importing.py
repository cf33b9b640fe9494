"""The two import hooks: one applies rules as their module is imported, and one serves modules that are gone."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from . import probes
from .rule import Module, Rule

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

#: The packages that have a file in `rules/`.
LIBRARIES: tuple[str, ...]
LIBRARIES = ("numpy", "torch", "torchvision", "scipy", "matplotlib", "PIL", "yaml", "librosa", "timm", "transformers")
LIBRARIES += ("megatron.core",)  # `megatron` itself has no code, so its import would not show


def rules_of(library: str) -> list[Rule]:
    return importlib.import_module(f".rules.{library.partition('.')[0]}", __package__).RULES


class _GoneModules:
    """Last among the finders, so that an installed module of the same name wins."""

    def __init__(self) -> None:
        self.rules: dict[str, Module] = {}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self.rules or probes.is_probe():
            return None
        is_package = any(other.startswith(f"{name}.") for other in self.rules)
        return ModuleSpec(name, self.rules[name], origin="restored by shim", is_package=is_package)  # type: ignore[arg-type]


class _Loader:
    """Stands in for a module's loader until the module runs, and then tells the watcher."""

    def __init__(self, spec: ModuleSpec, watcher: Watcher) -> None:
        self._spec, self._loader, self._watcher = spec, spec.loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        self._spec.loader = module.__loader__ = self._loader
        self._watcher.executing.add(self._spec.name)
        try:
            self._loader.exec_module(module)
        finally:
            self._watcher.executing.discard(self._spec.name)
        self._watcher.imported(self._spec.name)


class Watcher:
    """First among the finders. It finds nothing itself, and only learns when a module with rules has run."""

    restores_old_names = True

    def __init__(self) -> None:
        self.libraries = set(LIBRARIES)  # whose rules are not loaded yet
        self.waiting: dict[str, list[Rule]] = {}
        self.unwanted: list[Rule] = []
        self.gone = _GoneModules()
        self.searching: set[str] = set()
        self.executing: set[str] = set()  # these have yet to define the names that their rules change

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (name not in self.waiting and name not in self.libraries) or name in self.searching:
            return None
        self.searching.add(name)  # other hooks of this kind ask every finder too
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self.searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec, self)  # type: ignore[assignment]
        return spec

    def imported(self, name: str) -> None:
        # From sys.modules, since some packages put another object in their own place.
        module = sys.modules.get(name)
        if module is None or name in self.executing:
            return
        # A script's own `yaml.py` or `timm.py` is not the library.
        if name in self.libraries and hasattr(module, "__path__"):
            self.libraries.remove(name)
            self.add(rules_of(name))
        for rule in self.waiting.pop(name, ()):
            rule.apply(module)

    def add(self, rules: list[Rule]) -> None:
        for rule in rules:
            if isinstance(rule, Module):
                self.gone.rules[rule.dotted] = rule
            if not rule.is_wanted():
                self.unwanted.append(rule)
            elif rule.path:
                self.waiting.setdefault(rule.module, []).append(rule)
        for name in list(self.waiting):
            self.imported(name)

    def refresh(self) -> None:
        """Catch up with the libraries that are imported, and with a `--torch` that has been set since."""
        unwanted, self.unwanted = self.unwanted, []
        self.add(unwanted)
        for name in LIBRARIES:
            self.imported(name)


def running() -> Any:
    """This process's watcher. Not by isinstance: a child has this file twice, from start-up and as part of shim."""
    return next((finder for finder in sys.meta_path if hasattr(finder, "restores_old_names")), None)


def start() -> None:
    watcher = Watcher()
    sys.meta_path.insert(0, watcher)
    sys.meta_path.append(watcher.gone)
    watcher.add(rules_of("python"))
    watcher.refresh()
