"""Operations on lists of tensors, run by the extension or by plain torch. None of them waits for the device.

The lists of a call are parallel: row i is the i-th tensor of each. Arithmetic is float32. Scalars live on the device:

- `flag` (int32) is set to 1 on a non-finite input, and never cleared;
- `skip` (int32): when it is not 0, nothing changes;
- `factor` (float32) multiplies the gradients as they are read.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from torch.autograd.graph import increment_version

from shim.kernels.backend import describe, is_native, use
from shim.kernels.dispatch import Column, apply
from shim.kernels.scalars import clear_flag, clip_factor, finish_step, update_scale
from shim.kernels.settings import AdagradSettings, AdamSettings, SgdSettings

__all__ = [
    "AdagradSettings",
    "AdamSettings",
    "SgdSettings",
    "adagrad",
    "adam",
    "axpby",
    "clear_flag",
    "clip_factor",
    "copy",
    "count",
    "describe",
    "finish_step",
    "is_native",
    "lamb",
    "multiply",
    "novograd",
    "sgd",
    "squared_norms",
    "unscale",
    "update_scale",
    "use",
]

Tensors = Sequence[Tensor]


def _changed(*columns: Tensors | None) -> None:
    """The extension writes behind autograd's back; this lets it notice, as after any in-place operation."""
    for column in columns:
        if column:
            increment_version(column)


def unscale(
    grads: Tensors, earlier: Column, outs: Tensors, scale: Tensor, flag: Tensor, norms: bool = False
) -> Tensor | None:
    """out = grad / scale + earlier (where not None). With `norms`, returns each out's squared norm."""
    return apply("unscale", (grads, earlier, outs), flag=flag, factor=scale, sums=norms)


def axpby(
    xs: Tensors,
    ys: Tensors | None,
    outs: Tensors,
    a: float,
    b: float,
    flag: Tensor | None = None,
    check_x: bool = True,
    check_y: bool = True,
) -> None:
    """out = a * x + b * y, or a * x without `ys`."""
    apply("axpby", (xs, ys, outs), (a, b, check_x, check_y), flag=flag)
    _changed(outs)


def copy(sources: Tensors, targets: Tensors) -> None:
    """target = source, rounded to the target's dtype."""
    apply("copy", (sources, targets))
    _changed(targets)


def multiply(tensors: Tensors, factor: Tensor) -> None:
    """tensor *= factor. A factor of 1 costs no memory traffic."""
    apply("multiply", (tensors,), factor=factor)
    _changed(tensors)


def squared_norms(tensors: Tensors, flag: Tensor | None = None) -> Tensor:
    """Each tensor's sum of squares, as a float32 vector on the first one's device."""
    sums = apply("squared_norms", (tensors,), flag=flag, sums=True)
    assert sums is not None
    return sums


def count(counters: Tensors, skip: Tensor | None = None) -> None:
    """Add 1 to float32 step counters."""
    apply("count", (counters,), skip=skip)


def sgd(
    grads: Tensors,
    weights: Tensors,
    momenta: Tensors | None,
    copies: Tensors | None,
    steps: Column,
    settings: SgdSettings | Tensor,
    skip: Tensor | None = None,
    factor: Tensor | None = None,
) -> None:
    """An SGD step, also written to `copies`. Where a row's step counter is 1, its momentum starts as the gradient."""
    apply("sgd", (grads, weights, momenta, copies, steps), settings, skip=skip, factor=factor)
    _changed(weights, copies)


def adam(
    grads: Tensors,
    weights: Tensors,
    means: Tensors,
    variances: Tensors,
    copies: Tensors | None,
    steps: Tensors | None,
    settings: AdamSettings | Tensor,
    skip: Tensor | None = None,
    factor: Tensor | None = None,
) -> None:
    """An Adam step, also written to `copies`. Its number, from 1 on, is `settings.step` plus the row's `steps`."""
    apply("adam", (grads, weights, means, variances, copies, steps), settings, skip=skip, factor=factor)
    _changed(weights, copies)


def lamb(
    grads: Tensors,
    weights: Tensors,
    means: Tensors,
    variances: Tensors,
    copies: Tensors | None,
    steps: Tensors,
    settings: AdamSettings | Tensor,
    trust: bool,
    skip: Tensor | None = None,
    factor: Tensor | None = None,
) -> None:
    """A LAMB step: Adam's, with each tensor's update scaled to its weight's norm if `trust` is set."""
    if not trust:
        return adam(grads, weights, means, variances, copies, steps, settings, skip, factor)
    norms = apply("lamb_moments", (grads, weights, means, variances, steps), settings, skip, None, factor, sums=True)
    apply("lamb_weights", (weights, means, variances, copies, steps), settings, skip, per_row=norms)
    _changed(weights, copies)


def novograd(
    grads: Tensors,
    weights: Tensors,
    means: Tensors,
    copies: Tensors | None,
    steps: Tensors,
    norms: Tensor,
    settings: AdamSettings | Tensor,
    skip: Tensor | None = None,
    factor: Tensor | None = None,
) -> None:
    """A NovoGrad step, given each gradient's running norm."""
    apply("novograd", (grads, weights, means, copies, steps), settings, skip, factor=factor, per_row=norms)
    _changed(weights, copies)


def adagrad(
    grads: Tensors,
    weights: Tensors,
    totals: Tensors,
    copies: Tensors | None,
    settings: AdagradSettings | Tensor,
    skip: Tensor | None = None,
    factor: Tensor | None = None,
) -> None:
    """An Adagrad step, also written to `copies`."""
    apply("adagrad", (grads, weights, totals, copies), settings, skip=skip, factor=factor)
    _changed(weights, copies)
