"""Methods and attributes that shim puts on one optimizer. Its class, its copies and its pickles never get them."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

_REPLACED = "_shim_replaced"  # name -> the instance's own earlier value, in a tuple that is empty if it had none
_PUT = "_shim_put"  # name -> our value


def put(owner: Any, name: str, value: Any) -> None:
    attributes = vars(owner)
    if _REPLACED not in attributes:
        attributes[_REPLACED] = {}
        replace(owner, "__reduce_ex__", _reduce)
    attributes[_REPLACED].setdefault(name, (attributes[name],) if name in attributes else ())
    attributes[name] = attributes.setdefault(_PUT, {})[name] = value


def is_ours(owner: Any, name: str) -> bool:
    return name in vars(owner).get(_REPLACED, ())


def replace(owner: Any, name: str, function: Callable[..., Any]) -> Any:
    """Make `function(owner, ...)` a method of this instance, without a reference cycle. Returns that method's code."""
    reference = weakref.ref(owner)

    @functools.wraps(getattr(type(owner), name, function), updated=())
    def method(_: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (alive := reference()) is None:
            raise ReferenceError(
                f"The optimizer of this {name} is gone. Keep the optimizer itself, not only its method."
            )
        return function(alive, *args, **kwargs)

    put(owner, name, MethodType(torch.compiler.disable(method), weakref.proxy(owner)))
    return vars(owner)[name].__func__


def present(owner: Any, name: str) -> Callable[[Any], Callable[..., Any]]:
    """Call ahead of `replace`. The result takes the owner, and gives the function that it would call without shim.

    A class's method is looked up at each call, since other libraries patch classes at any time.
    """
    if name not in vars(owner) and inspect.isfunction(inspect.getattr_static(type(owner), name, None)):
        return lambda self: getattr(type(self), name)
    bound = getattr(owner, name)
    return lambda _: lambda _, /, *args, **kwargs: bound(*args, **kwargs)


def _without_ours(owner: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    replaced = vars(owner).get(_REPLACED, {})
    kept = {name: value for name, value in attributes.items() if name not in replaced and not name.startswith("_shim")}
    return kept | {name: earlier[0] for name, earlier in replaced.items() if earlier and name in attributes}


def _reduce(owner: Any, protocol: int) -> Any:
    """What `copy` and `pickle` call. Wrappers hand them their whole `__dict__`."""
    kind: Any = type(owner)
    recipe = kind.__reduce_ex__(owner, protocol)
    if len(recipe) > 2 and isinstance(recipe[2], dict):
        return *recipe[:2], _without_ours(owner, recipe[2]), *recipe[3:]
    return recipe


def take_off(owner: Any) -> None:
    """A wrapper that the script has put round one of our methods stays, and that method then passes calls on."""
    ours = vars(owner).get(_PUT, {})
    kept = _without_ours(owner, vars(owner))
    kept |= {name: value for name, value in vars(owner).items() if value is not ours.get(name, value)}
    vars(owner).clear()
    vars(owner).update(kept)
