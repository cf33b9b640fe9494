"""Functions and call forms that numpy has dropped."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np

from .. import callers, settings

sctypes = {
    "int": [np.int8, np.int16, np.int32, np.int64],
    "uint": [np.uint8, np.uint16, np.uint32, np.uint64],
    "float": [np.float16, np.float32, np.float64, np.longdouble],
    "complex": [np.complex64, np.complex128, np.clongdouble],
    "others": [bool, object, bytes, str, np.void],
}


class _Casts(dict[Any, Any]):
    def __missing__(self, dtype: Any) -> Any:
        return lambda x: np.asarray(x).astype(dtype)


cast = _Casts()


def alen(a: Any) -> int:
    return len(a) if hasattr(a, "__len__") else 1


def asfarray(a: Any, dtype: Any = np.float64) -> Any:
    return np.asarray(a, dtype if np.issubdtype(dtype, np.inexact) else np.float64)


def asscalar(a: Any) -> Any:
    return a.item()


def find_common_type(array_types: Any, scalar_types: Any) -> Any:
    """A scalar's type counts only if it is of a higher kind than the arrays'."""
    arrays, scalars = (np.result_type(*each) if len(each) else None for each in (array_types, scalar_types))
    if arrays is None or scalars is None:
        return scalars if arrays is None else arrays
    is_higher = "buifcSUVOMm".index(scalars.kind) > "buifcSUVOMm".index(arrays.kind)
    return np.promote_types(arrays, scalars) if is_higher else arrays


def in1d(ar1: Any, ar2: Any, assume_unique: bool = False, invert: bool = False) -> Any:
    return np.isin(ar1, ar2, assume_unique, invert).ravel()


def issubclass_(arg1: Any, arg2: Any) -> bool:
    return isinstance(arg1, type) and issubclass(arg1, arg2)


def obj2sctype(rep: Any, default: Any = None) -> Any:
    if issubclass_(rep, np.generic):
        return rep
    try:
        return (rep.dtype if isinstance(rep, np.ndarray) else np.dtype(rep)).type
    except TypeError:
        return default


def issubsctype(arg1: Any, arg2: Any) -> bool:
    return issubclass(obj2sctype(arg1), obj2sctype(arg2))


def issctype(rep: Any) -> bool:
    return isinstance(rep, type | np.dtype) and obj2sctype(rep) not in (None, np.object_)


def maximum_sctype(t: Any) -> Any:
    given = obj2sctype(t)
    widest = {"i": np.int64, "u": np.uint64, "f": np.longdouble, "c": np.clongdouble}
    return t if given is None else widest.get(np.dtype(given).kind, given)


def sctype2char(sctype: Any) -> str:
    return np.dtype(obj2sctype(sctype)).char


def msort(a: Any) -> Any:
    return np.sort(a, axis=0)


def recfromtxt(fname: Any, **options: Any) -> Any:
    options.setdefault("dtype", None)
    return np.genfromtxt(fname, **options).view(np.recarray)


def recfromcsv(fname: Any, **options: Any) -> Any:
    return recfromtxt(fname, **{"case_sensitive": "lower", "names": True, "delimiter": ",", **options})


def itemset(a: Any, *args: Any) -> None:
    *index, value = args
    where = index[0] if len(index) == 1 else tuple(index) or 0
    (a if isinstance(where, tuple) else a.flat)[where] = value


def newbyteorder(a: Any, new_order: str = "S") -> Any:
    return a.view(a.dtype.newbyteorder(new_order))


def ptp(a: Any, *args: Any, **kwargs: Any) -> Any:
    return np.ptp(a, *args, **kwargs)


def _is_ragged() -> bool:
    return "inhomogeneous shape" in str(sys.exc_info()[1])


def array(function: Any, object: Any, dtype: Any = None, **options: Any) -> Any:
    """For the script alone: libraries count on these errors to check their input."""
    error = sys.exc_info()[1]
    if not callers.is_script():
        return NotImplemented
    if dtype is None and _is_ragged():
        return function(object, "O", **{name: value for name, value in options.items() if name != "copy"})
    if isinstance(error, OverflowError) and "out of bounds for" in str(error):
        return function(object, np.int64, **options).astype(dtype)
    if options.get("copy") is False and function.__name__ == "array" and "avoid copy" in str(error):
        return function(object, dtype, **{**options, "copy": None})
    return NotImplemented


def save(function: Any, file: Any, arr: Any, *args: Any, **kwargs: Any) -> Any:
    return function(file, np.array(arr, object), *args, **kwargs) if _is_ragged() else NotImplemented


def permutation(function: Any, x: Any) -> Any:
    return function(np.array(x, object)) if _is_ragged() and callers.is_script() else NotImplemented


def print_all(function: Any, *args: Any, threshold: Any, **kwargs: Any) -> Any:
    return function(*args, threshold=sys.maxsize, **kwargs) if str(threshold) == "nan" else NotImplemented


def load(function: Any, file: Any, mmap_mode: Any = None, *, encoding: str = "ASCII") -> Any:
    if not settings.trusts_checkpoints():
        return NotImplemented
    return function(file, mmap_mode, allow_pickle=True, encoding=encoding)


def fromstring(function: Any, string: Any, dtype: Any = float, count: int = -1, sep: str = "") -> Any:
    if sep:
        return NotImplemented
    return np.frombuffer(string.encode() if isinstance(string, str) else string, dtype, count).copy()


def linspace(function: Any, start: Any, stop: Any, num: Any, *args: Any, **kwargs: Any) -> Any:
    return function(start, stop, int(num), *args, **kwargs) if isinstance(num, float | np.floating) else NotImplemented


def cross(function: Any, a: Any, b: Any) -> Any:
    a, b = np.asarray(a), np.asarray(b)
    sizes = {a.shape[-1:], b.shape[-1:]}
    if sizes not in ({(2,)}, {(2,), (3,)}):
        return NotImplemented
    product = function(*(np.pad(v, [(0, 0)] * (v.ndim - 1) + [(0, 3 - v.shape[-1])]) for v in (a, b)))
    return product if (3,) in sizes else product[..., 2]


def sum_generator(function: Any, a: Any) -> Any:
    is_refused = isinstance(a, Generator) and "np.sum(generator)" in str(sys.exc_info()[1])
    return sum(a) if is_refused else NotImplemented


def stack(function: Any, arrays: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(arrays, Iterable) or hasattr(arrays, "__getitem__"):
        return NotImplemented
    return function(list(arrays), *args, **kwargs)
