"""Functions that Python's standard library has dropped."""

from __future__ import annotations

import collections
import collections.abc
import dataclasses
import functools
import html
import importlib.util
import inspect
import platform
import random
import types
from typing import Any

ArgSpec = collections.namedtuple("ArgSpec", "args varargs keywords defaults")


def getargspec(func: Any) -> ArgSpec:
    return ArgSpec(*inspect.getfullargspec(func)[:4])


def coroutine(func: Any) -> Any:
    """Today's asyncio runs only what `async def` makes, so a generator or a plain function goes inside one."""
    if inspect.iscoroutinefunction(func):
        return func
    steps = types.coroutine(func) if inspect.isgeneratorfunction(func) else func

    @functools.wraps(func)
    async def run(*args: Any, **kwargs: Any) -> Any:
        result = steps(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    return run


def gcd(a: Any, b: Any) -> Any:
    """Unlike `math.gcd`, it takes floats and fractions, and the result has the sign of `b`."""
    while b:
        a, b = b, a % b
    return a


def formatargspec(
    args: Any,
    varargs: Any = None,
    varkw: Any = None,
    defaults: Any = None,
    kwonlyargs: Any = (),
    kwonlydefaults: Any = None,
    annotations: Any = None,
    *,
    formatvalue: Any = lambda value: f"={value!r}",
) -> str:
    values = {**dict(zip(reversed(args), reversed(defaults or ()), strict=False)), **(kwonlydefaults or {})}
    notes = {name: inspect.formatannotation(note) for name, note in (annotations or {}).items()}

    def show(name: str) -> str:
        return (
            name + (f": {notes[name]}" if name in notes else "") + (formatvalue(values[name]) if name in values else "")
        )

    star = [f"*{show(varargs or '')}"] if varargs or kwonlyargs else []
    parts = [*map(show, args), *star, *map(show, kwonlyargs or ()), *([f"**{show(varkw)}"] if varkw else [])]
    return f"({', '.join(parts)})" + (f" -> {notes['return']}" if "return" in notes else "")


def find_loader(name: str) -> Any:
    spec = importlib.util.find_spec(name)
    return spec and spec.loader


def linux_distribution(*args: Any, **kwargs: Any) -> tuple[str, ...]:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    return tuple(release.get(key, "") for key in ("ID", "VERSION_ID", "VERSION_CODENAME"))


def unescape(parser: Any, text: str) -> str:
    return html.unescape(text)


def unhashable_default(get_field: Any, cls: type, name: str, *args: Any) -> Any:
    """Only lists, dicts and sets used to be refused."""
    declared = getattr(cls, name, None)
    holder, slot = (declared, "default") if isinstance(declared, dataclasses.Field) else (cls, name)
    default = getattr(holder, slot, None)
    if type(default).__hash__ is not None or isinstance(default, list | dict | set):
        return NotImplemented
    setattr(holder, slot, None)
    try:
        field = get_field(cls, name, *args)
    finally:
        setattr(holder, slot, default)
    field.default = default
    return field


def whole_floats(function: Any, *args: Any) -> Any:
    whole = [int(arg) if isinstance(arg, float) and arg.is_integer() else arg for arg in args]
    return NotImplemented if all(new is old for new, old in zip(whole, args, strict=True)) else function(*whole)


def sample(function: Any, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(arg, collections.abc.Set) for arg in args):
        return NotImplemented
    return function(*(tuple(arg) if isinstance(arg, collections.abc.Set) else arg for arg in args), **kwargs)


def seed(function: Any, *args: Any) -> Any:
    *generator, value = args
    return function(*generator, hash(value) % 2**64) if isinstance(value, collections.abc.Hashable) else NotImplemented


def shuffle(function: Any, *args: Any, **kwargs: Any) -> Any:
    items, *rest = (*args[isinstance(args[0], random.Random) :], *kwargs.values()) if args else (None,)
    if len(rest) != 1:
        return NotImplemented
    if rest[0] is None:
        return function(*args[: args.index(items) + 1])
    for last in range(len(items) - 1, 0, -1):  # type: ignore[arg-type]
        other = int(rest[0]() * (last + 1))
        items[last], items[other] = items[other], items[last]  # type: ignore[index]
    return None
