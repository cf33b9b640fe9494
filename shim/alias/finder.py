"""The import hook behind the alias.

Every child process loads this file as it starts, so it imports only the cheap parts of the standard library.
shim, and torch with it, are imported when a script asks for one of Apex's modules.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import warnings
from importlib.machinery import ModuleSpec
from types import ModuleType

from .names import AMP_FILES, LEFT_TO_APEX, MODULES

TYPE_CHECKING = False  # importing typing for this would cost each child more than the rest of the file
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence
    from importlib.metadata import Distribution, DistributionFinder

_HERE = os.path.dirname(os.path.abspath(__file__))

_SUBPACKAGES = [name.partition(".")[2] for name in MODULES if name.startswith("apex.")]


def _installed(name: str) -> ModuleSpec | None:
    """The top-level module that Python would find without the alias. A bare folder, such as a clone, is none."""
    for finder in sys.meta_path:
        if not _is_ours(finder) and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, None)
            if spec is not None and spec.origin is not None:
                return spec
    return None


def _is_ours(finder: object) -> bool:
    # Not isinstance: a child process has this file twice, from start-up and as part of shim.
    return getattr(finder, "serves_apex_from_shim", False)


def _contains(package: ModuleSpec | None, name: str) -> bool:
    folders = (package and package.submodule_search_locations) or ()
    return any(os.path.isfile(os.path.join(folder, name, "__init__.py")) for folder in folders)


def _is_nvidias(apex: ModuleSpec | None) -> bool:
    return any(_contains(apex, name) for name in ("amp", "multi_tensor_apply", "optimizers", "normalization"))


def _is_current(apex: ModuleSpec | None) -> bool:
    """Whether this is an Apex from after amp's removal. An older one's optimizers are tied to its own amp."""
    return _is_nvidias(apex) and not _contains(apex, "amp")


def import_shim() -> None:
    """A child may lack the path by which its parent found shim, as when that ran from a checkout."""
    spec = importlib.util.find_spec("shim")
    if spec is not None and spec.origin is not None:
        if not _contains(spec, "alias"):
            raise ImportError(f"{spec.origin} hides the package shim, which stands in for Apex. Rename or remove it.")
        importlib.import_module("shim")
        return
    root = os.path.dirname(os.path.dirname(_HERE))
    sys.path.append(root)
    try:
        importlib.import_module("shim")
    finally:
        sys.path.remove(root)


def _import_subpackage(name: str) -> ModuleType:
    """``apex.__getattr__``: Apex imported its subpackages, so scripts use them after a bare ``import apex``."""
    if name not in _SUBPACKAGES:
        raise AttributeError(f"module 'apex' has no attribute {name!r}. shim provides {', '.join(_SUBPACKAGES)}.")
    return importlib.import_module(f"apex.{name}")


def _complete(apex: ModuleType) -> None:
    own = vars(apex).get("__getattr__", _import_subpackage)
    vars(apex)["__getattr__"] = lambda name: (_import_subpackage if name in _SUBPACKAGES else own)(name)


class _PackageLoader:
    """Loads ``apex`` itself: the installed one where it is current, else an empty package."""

    def __init__(self, installed: ModuleSpec | None) -> None:
        self.installed = installed

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        installed = self.installed
        if installed is not None and installed.loader is not None and _is_current(installed):
            module.__spec__, module.__loader__ = installed, installed.loader
            installed.loader.exec_module(module)
        else:
            vars(module)["__all__"] = list(_SUBPACKAGES)
        _complete(module)
        if installed is not None and not _is_nvidias(installed):
            warnings.warn(
                f"{installed.origin} is not NVIDIA Apex, and shim hides it. The package `apex` on PyPI is an unrelated "
                "toolkit for the Pyramid web framework: if you installed it by mistake, run `pip uninstall apex`.",
                stacklevel=2,
            )


class _AliasLoader:
    """Puts one of shim's modules, the very object, under Apex's name."""

    def __init__(self, target: str) -> None:
        self.target = target

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        import_shim()
        module = sys.modules[placeholder.__name__] = importlib.import_module(self.target)
        # Importing a submodule binds it in its package. Where an object has taken that name (amp._amp_state),
        # the submodule must count as imported already, or the object would be overwritten.
        for name, value in list(vars(module).items()):
            submodule = sys.modules.get(f"{self.target}.{name}")
            if submodule is not None and submodule is not value:
                sys.modules[f"{placeholder.__name__}.{name}"] = submodule


def _target(name: str) -> str | None:
    """The module of shim that serves `name`, if any does."""
    if name in LEFT_TO_APEX and _is_nvidias(apex := _installed("apex")) and _contains(apex, name.partition(".")[2]):
        return None
    if name in MODULES:
        target, extension = MODULES[name]
        if extension is not None and _installed(extension) is not None:
            apex = _installed("apex")
            if _is_current(apex) and (name == extension or _contains(apex, name.partition(".")[2])):
                return None
        return target
    if name in AMP_FILES:
        return "shim"
    parent, _, child = name.rpartition(".")
    package = sys.modules.get(parent)
    if package is None or package.__name__.partition(".")[0] != "shim":
        return None
    target = f"{package.__name__}.{child}"
    return target if importlib.util.find_spec(target) is not None else None


class Finder:
    """Answers the import system, and importlib.metadata, for Apex's names."""

    serves_apex_from_shim = True

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name == "apex":
            installed = _installed(name)
            nvidias = installed if _is_nvidias(installed) else None
            spec = ModuleSpec(name, _PackageLoader(installed), origin=nvidias.origin if nvidias else __file__)  # type: ignore[arg-type]
            spec.submodule_search_locations = nvidias.submodule_search_locations if nvidias else []
            spec.has_location = True
            return spec
        if name in MODULES or name.startswith("apex."):
            ours = _target(name)
            if ours is not None:
                return ModuleSpec(name, _AliasLoader(ours), origin=ours)  # type: ignore[arg-type]
        return None

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        # By name only. In a listing, it would put the unrelated `apex` of PyPI into frozen requirements.
        if context is not None and (context.name or "").lower() == "apex":
            from importlib.metadata import Distribution, MetadataPathFinder

            if _is_nvidias(_installed("apex")):
                yield from MetadataPathFinder.find_distributions(context)
            yield Distribution.at(_HERE)


def activate() -> None:
    """Turn the alias on in this process."""
    if any(map(_is_ours, sys.meta_path)):
        return
    apex = sys.modules.get("apex")
    if apex is not None:
        if not _is_current(getattr(apex, "__spec__", None)):
            raise RuntimeError(
                f"Another apex is already imported: {apex!r}. Call shim.install() before the first `import apex`, "
                "or start the script with `python -m shim run`."
            )
        _complete(apex)
    sys.meta_path.insert(0, Finder())
