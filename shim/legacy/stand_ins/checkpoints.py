"""`torch.load` for files with more than tensors in them. It stays on torch's safe unpickler unless the user says so."""

from __future__ import annotations

import os
import pickle
import pkgutil
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from .. import settings
from ..summary import note

#: Building one of these runs no code of the file's choosing.
_PLAIN = """argparse:Namespace types:SimpleNamespace builtins:range builtins:slice builtins:frozenset
    pathlib:PosixPath pathlib:PurePosixPath pathlib:PureWindowsPath fractions:Fraction decimal:Decimal
    datetime:datetime datetime:date datetime:time datetime:timedelta datetime:timezone"""

_lock = threading.RLock()  # torch keeps one list of allowed names for all threads


def _numpy_values() -> list[Any]:
    np = sys.modules.get("numpy")  # torch has imported it, if it is installed
    if np is None:
        return []
    scalar = np.float32(0).__reduce__()[0]
    kinds = {type(np.dtype(code)) for code in np.typecodes["All"] if code not in "OV"}

    def dtype(*args: Any) -> Any:
        made = np.dtype(*args)
        if type(made) not in kinds:  # raw bytes could pose as pointers to objects
            raise pickle.UnpicklingError(f"GLOBAL numpy.dtype({made.str!r}) can hold any object")
        return made

    def ndarray(*args: Any) -> None:  # numpy's own files name the class, and never call it
        raise pickle.UnpicklingError("GLOBAL numpy.ndarray(...) can hold any object")

    # An array's class must be allowed before it is filled. No file can name it: a name ends at a line break.
    allowed = [*kinds, (np.ndarray, "\n"), (ndarray, "numpy.ndarray"), (dtype, "numpy.dtype")]
    for home in ("numpy.core.multiarray", "numpy._core.multiarray"):  # before and since numpy 2
        allowed += [(scalar, f"{home}.scalar"), (lambda *empty: np.empty(0, "b"), f"{home}._reconstruct")]
    return allowed


def _is_refusal(error: Exception) -> bool:
    return "weights_only" in str(error)


def load(function: Any, used: Callable[[], None], /, f: Any, *args: Any, **kwargs: Any) -> Any:
    has_chosen = len(args) > 1 or any(kwargs.get(name) is not None for name in ("weights_only", "pickle_module"))
    if has_chosen:
        return function(f, *args, **kwargs)
    start = f.tell() if getattr(f, "seekable", bool)() else None

    def read(**options: Any) -> Any:
        if start is not None:
            f.seek(start)
        return function(f, *args, **{**kwargs, **options})

    try:
        return read()
    except (pickle.UnpicklingError, RuntimeError) as error:
        if not _is_refusal(error):
            raise
    if settings.trusts_checkpoints():
        note("torch.load: any object, by --trust-checkpoints")
        return read(weights_only=False)
    plain = [*map(pkgutil.resolve_name, _PLAIN.split()), *_numpy_values()]
    with _lock:
        present = torch.serialization.get_safe_globals()  # leaving the block would take the script's own away
        try:
            with torch.serialization.safe_globals([each for each in plain if each not in present]):
                result = read()
        except (pickle.UnpicklingError, RuntimeError) as error:
            if not _is_refusal(error):
                raise
            raise type(error)(_refusal(f, str(error))) from None
    used()
    return result


def _refusal(file: Any, torchs_message: str) -> str:
    name = os.fspath(file) if isinstance(file, str | os.PathLike) else getattr(file, "name", "this file")
    found = re.search(r"GLOBAL (\S+)", torchs_message)
    cause = f"holds {found[1]}, which is not plain data" if found else "is more than plain data, or is damaged"
    if re.search(r"not in the zipfile format|legacy \.tar format", torchs_message):
        cause = "is not in the format of torch 1.6 and later, and this torch can open no other safely"
    return (
        f"Weights only load failed: {name} {cause}. Opening it can run any code that is in it. If you trust where it "
        "came from, run the script with `shim run --trust-checkpoints`, or set SHIM_TRUST_CHECKPOINTS=1."
    )
