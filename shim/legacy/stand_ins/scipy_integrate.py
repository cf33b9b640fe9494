"""Simpson's rule as scipy had it. Today's `simpson` gives another value for an even number of samples."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.integrate import simpson, trapezoid


def simps(y: Any, x: Any = None, dx: float = 1.0, axis: int = -1, even: str = "avg") -> Any:
    """An odd number of intervals leaves one to the trapezoid rule. `even` says which ones Simpson's rule takes."""
    y = np.moveaxis(np.asarray(y), axis, -1)
    if x is not None:
        x = np.moveaxis(np.asarray(x), axis if np.ndim(x) > 1 else 0, -1)

    def over(rule: Any, part: slice) -> Any:
        return rule(y[..., part], x=None if x is None else x[..., part], dx=dx)

    if y.shape[-1] % 2:
        return over(simpson, slice(None))
    first = over(simpson, slice(-1)) + over(trapezoid, slice(-2, None))
    last = over(trapezoid, slice(2)) + over(simpson, slice(1, None))
    totals = {"avg": (first + last) / 2, "first": first, "last": last}
    if even not in totals:
        raise ValueError(f"`even` is {even!r}. Give 'avg', 'first' or 'last'.")
    return totals[even]
