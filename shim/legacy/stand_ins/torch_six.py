"""`torch._six`, with the values that its names had on Python 3."""

import builtins  # noqa: F401
import collections.abc as container_abcs  # noqa: F401
import queue  # noqa: F401
import sys
from io import StringIO  # noqa: F401
from math import inf, nan  # noqa: F401

PY2, PY3, PY37 = False, True, sys.version_info >= (3, 7)
string_classes = (str, bytes)
int_classes = int
FileNotFoundError = FileNotFoundError
imap = map


def with_metaclass(meta: type, *bases: type) -> type:
    """A base for a class statement, which hands the class `meta` and `bases` and then drops out."""

    class Passing(type):
        def __new__(cls, name: str, _: object, body: dict) -> type:  # type: ignore[misc]
            return meta(name, bases, body)

    return type.__new__(Passing, "Passing", (), {})


def raise_from(value: BaseException, from_value: BaseException | None) -> None:
    raise value from from_value


def get_function_from_type(cls: type, name: str) -> object:
    return getattr(cls, name, None)


def istuple(obj: object) -> bool:
    return isinstance(obj, tuple)
