"""Operations on lists of tensors, run by the extension or by plain torch. The extension never waits for the device.

The lists of a call are parallel: row i is the i-th tensor of each. Arithmetic is float32. Scalars live on the device:

- `flag` (int32) is set to 1 on a non-finite input, and never cleared;
- `skip` (int32): when it is not 0, nothing changes;
- `factor` (float32) multiplies the gradients as they are read.

Only `axpby` and `multiply` raise version counters. As in Apex, a backward through an older graph survives an update.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from shim.kernels.backend import describe, is_native, use
from shim.kernels.dispatch import Column, apply, is_batched
from shim.kernels.scalars import clear_flag, clip_factor, finish_step, update_scale
from shim.kernels.settings import AdagradSettings, AdamSettings, EarlyAdamSettings, SgdSettings
from shim.torch_private import versions

__all__ = [
    "AdagradSettings",
    "AdamSettings",
    "EarlyAdamSettings",
    "SgdSettings",
    "adagrad",
    "adam",
    "axpby",
    "clear_flag",
    "clip_factor",
    "copy",
    "count",
    "describe",
    "early_adam",
    "finish_step",
    "is_batched",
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


def _changed(tensors: Tensors) -> None:
    """Kernels write behind autograd's back; this lets it notice, as after any in-place operation."""
    if tensors:
        versions.increment_versions(tensors)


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


def multiply(tensors: Tensors, factor: Tensor) -> None:
    """tensor *= factor. A factor of 1 costs no memory traffic."""
    apply("multiply", (tensors,), factor=factor)
    _changed(tensors)


def squared_norms(tensors: Tensors, flag: Tensor | None = None, factor: Tensor | None = None) -> Tensor:
    """The sum of squares of each tensor * factor, as a float32 vector on the first one's device."""
    sums = apply("squared_norms", (tensors,), flag=flag, factor=factor, sums=True)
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


def early_adam(
    grads: Tensors,
    weights: Tensors,
    means: Tensors,
    variances: Tensors,
    copies: Tensors | None,
    steps: Tensors,
    settings: EarlyAdamSettings | Tensor,
    skip: Tensor | None = None,
    factor: Tensor | None = None,
) -> None:
    """As `adam`, but the bias correction is in the step size, so that eps meets the uncorrected variance."""
    apply("early_adam", (grads, weights, means, variances, copies, steps), settings, skip=skip, factor=factor)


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
    whole: Callable[[Any], Tensor] = lambda sums: sums,
) -> None:
    """A LAMB step: Adam's, with each tensor's update scaled to its weight's norm if `trust` is set.

    Where the rows are parts of larger tensors, `whole` turns their sums of squares into those of the larger ones.
    """
    if not trust:
        return adam(grads, weights, means, variances, copies, steps, settings, skip, factor)
    norms = apply("lamb_moments", (grads, weights, means, variances, steps), settings, skip, None, factor, sums=True)
    apply("lamb_weights", (weights, means, variances, copies, steps), settings, skip, per_row=whole(norms))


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
