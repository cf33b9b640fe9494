"""The user's own rules: `register_half_function` and its siblings, and edits to `amp.lists`."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, get_args

import torch
import torch.nn.functional as F

from shim.core import patching
from shim.core.casts.wrappers import Function, Kind, casting
from shim.core.policy import OptionError


@dataclass
class _Rule:
    """For one function. Its kind can change without a new replacement, which would cover another library's."""

    owner: Any
    name: str
    registered: Kind | None = None
    listed: Kind | None = None  #: by an edit of `amp.lists`, which a registration outranks
    undo: ExitStack = field(default_factory=ExitStack)

    def install(self) -> None:
        patching.replace(self.undo, self.owner, self.name, self._wrap)

    def _wrap(self, original: Function) -> Function:
        final = _is_operation(self.owner, original)
        variants = {None: original, **{kind: casting(original, kind, final=final) for kind in get_args(Kind)}}
        return lambda *args, **kwargs: variants[self.registered or self.listed](*args, **kwargs)


_rules: dict[tuple[int, str], _Rule] = {}


def _is_operation(owner: Any, function: Function) -> bool:
    """Whether all its tensors are arguments, as in torch's functions. A layer's method also has weights to cast."""
    is_method = isinstance(owner, type) or inspect.ismethod(function)
    home = (getattr(function, "__module__", None) or "").partition(".")[0]
    return owner is torch.Tensor or (home == "torch" and not is_method)


@patching.row(
    "the functions named in `register_*_function`, or moved in `amp.lists`",
    when="O1, O4",
    why="They cast their arguments as you asked.",
)
def replacements(undo: ExitStack) -> None:
    @undo.callback
    def take_back() -> None:
        for rule in reversed(_rules.values()):
            rule.undo.close()

    for rule in _rules.values():
        rule.install()


def _rule_for(owner: Any, name: str) -> _Rule:
    if (id(owner), name) not in _rules:
        rule = _Rule(owner, name)
        rule.install()  # also while the casts are off, to learn now whether it can be done
        if not replacements.is_applied:
            rule.undo.close()
        _rules[id(owner), name] = rule
    return _rules[id(owner), name]


def register(owner: Any, name: str, kind: Kind) -> None:
    """Have `owner.name` cast its arguments whenever the casts are on, whatever its built-in rule."""
    if not isinstance(name, str) or not callable(getattr(owner, name, None)):
        raise OptionError(f"No function named {name!r} in {owner!r}. Pass the module or class, then the name.")
    try:
        with patching.lock:
            _rule_for(owner, name).registered = kind
    except (AttributeError, TypeError) as error:
        raise OptionError(
            f"{name!r} of {owner!r} cannot be replaced. Wrap it in amp.{kind}_function and call that."
        ) from error


def set_functional_rules(kinds: Mapping[str, Kind]) -> None:
    """Replace the set of `torch.nn.functional` names that depart from their built-in rule."""
    with patching.lock:
        for name in {*kinds, *(rule.name for rule in _rules.values() if rule.owner is F)}:
            _rule_for(F, name).listed = kinds.get(name)


def clear() -> None:
    replacements.undo()
    _rules.clear()
