"""Every use of a private torch name lives in this package, and each has a test in tests/torch_private."""

from __future__ import annotations

import contextlib
import re
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

OLDEST = (2, 4)
#: Major and minor number. A nightly build counts as the release that it leads to.
RELEASE = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


class UnsupportedTorch(RuntimeError):
    """No ImportError, since scripts take that for "Apex is not installed", and train on in float32."""


def require(release: tuple[int, int], feature: str) -> None:
    """Refuse a feature that has no fallback for an older torch."""
    if release > RELEASE:
        raise UnsupportedTorch(
            f"{feature} needs torch {release[0]}.{release[1]} or later, and this is torch {torch.__version__}. "
            "To upgrade it: pip install --upgrade torch"
        )


@contextlib.contextmanager
def importing(feature: str) -> Iterator[None]:
    """A block that imports a part of shim. Raises UnsupportedTorch if torch is too old, or has dropped a name."""
    require(OLDEST, "shim")
    try:
        yield
    except (AttributeError, ImportError, KeyError) as error:
        folders = [Path(frame.filename).parent for frame in traceback.extract_tb(error.__traceback__)[1:]]
        if Path(__file__).parent not in folders:
            raise
        raise UnsupportedTorch(
            f"{feature} can't run on torch {torch.__version__}, which lacks a private name that it uses ({error}). "
            f'Upgrade shim, or go back to an earlier torch: pip install "torch<{RELEASE[0]}.{RELEASE[1]}"'
        ) from None
