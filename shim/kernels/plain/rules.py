"""The element-wise rules in plain torch: for any device and any tensor, and the reference for csrc/."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor


@dataclass
class Row:
    """What a rule gets beside its tensors, and what it gives beside their new values."""

    settings: Sequence[Any]
    factor: Tensor | float
    extra: Any  #: the row's part of `per_row`, value by value
    checked: list[Tensor] = field(default_factory=list)
    squared: list[Tensor] = field(default_factory=list)


@dataclass(frozen=True)
class Rule:
    compute: Callable[..., tuple[Tensor | None, ...]]  #: returns each column's new value, or None to leave it
    sums: int = 0
    counter: int | None = None  #: the column that holds step counters


def _unscale(row: Row, grad: Tensor, earlier: Tensor | None, _: Tensor) -> tuple[Tensor | None, ...]:
    fresh = grad * (1 / row.factor)
    out = fresh if earlier is None else fresh + earlier
    row.checked.append(fresh)
    row.squared.append(out)
    return None, None, out


def _axpby(row: Row, x: Tensor, y: Tensor | None, _: Tensor) -> tuple[Tensor | None, ...]:
    a, b, check_x, check_y = row.settings
    row.checked += [t for t, check in ((x, check_x), (y, check_y)) if check and t is not None]
    return None, None, a * x if y is None else a * x + b * y


def _squared_norms(row: Row, x: Tensor) -> tuple[None]:
    row.checked.append(x)
    row.squared.append(x * row.factor)
    return (None,)


# Settings may be device scalars, so switches are multiplied in, not branched on.
def _sgd(row: Row, g: Tensor, w: Tensor, m: Tensor | None, _: Any, t: Tensor | None) -> tuple[Tensor | None, ...]:
    lr, momentum, dampening, decay, nesterov, late = row.settings
    g = g * row.factor + (1 - late) * decay * w
    if m is not None:
        m = momentum * m + (1 - dampening) * g
        m = m if t is None else torch.where(t == 1, g, m)
        g = nesterov * g + (nesterov * momentum + (1 - nesterov)) * m
    w = w - lr * (g + late * decay * w)
    return None, w, m, w, None


class _Moments:
    """Adam's arithmetic, which LAMB and NovoGrad share."""

    def __init__(self, row: Row, t: Tensor | None) -> None:
        self.lr, self.fade1, self.fade2, self.eps, decay, decoupled, corrected, averaged, step = row.settings
        self.early_decay, self.late_decay = decay * (1 - decoupled), decay * decoupled
        self.share = averaged * self.fade1 + (1 - averaged)
        steps = step if t is None else t + step
        self.bias1, self.bias2 = (
            corrected * -torch.expm1(steps * torch.log1p(-torch.as_tensor(fade, dtype=torch.float32))) + (1 - corrected)
            if t is not None or corrected
            else 1.0
            for fade in (self.fade1, self.fade2)
        )

    def advance(self, g: Tensor, w: Tensor, m: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        g = g + self.early_decay * w
        return (1 - self.fade1) * m + self.share * g, (1 - self.fade2) * v + self.fade2 * g * g

    def update(self, w: Tensor, m: Tensor, v: Tensor) -> Tensor:
        return m / self.bias1 / ((v / self.bias2).sqrt() + self.eps) + self.late_decay * w


def _adam(row: Row, g: Tensor, w: Tensor, m: Tensor, v: Tensor, _: Any, t: Tensor | None) -> tuple[Tensor | None, ...]:
    moments = _Moments(row, t)
    m, v = moments.advance(g * row.factor, w, m, v)
    w = w - moments.lr * moments.update(w, m, v)
    return None, w, m, v, w, None


def _early_adam(row: Row, g: Tensor, w: Tensor, m: Tensor, v: Tensor, _: Any, t: Tensor) -> tuple[Tensor | None, ...]:
    lr, fade1, fade2, eps, decay, corrected, inside, late, step = row.settings
    g = g * row.factor
    m, v = (1 - fade1) * m + fade1 * g, (1 - fade2) * v + fade2 * g * g
    bias1, bias2 = (-torch.expm1((t + step) * torch.log1p(-torch.as_tensor(fade))) for fade in (fade1, fade2))
    step_size = lr * (corrected * bias2.sqrt() / bias1 + (1 - corrected))
    w = w - step_size * (m / ((v + inside * eps).sqrt() + (1 - inside) * eps) + (1 - late) * decay * w)
    w = w - late * lr * decay * w
    return None, w, m, v, w, None


def _lamb_moments(row: Row, g: Tensor, w: Tensor, m: Tensor, v: Tensor, t: Tensor) -> tuple[Tensor | None, ...]:
    moments = _Moments(row, t)
    m, v = moments.advance(g * row.factor, w, m, v)
    row.squared += [w, moments.update(w, m, v)]
    return None, None, m, v, None


def _lamb_weights(row: Row, w: Tensor, m: Tensor, v: Tensor, _: Any, t: Tensor) -> tuple[Tensor | None, ...]:
    moments = _Moments(row, t)
    weight_norm, update_norm = row.extra.sqrt()
    ratio = torch.where((weight_norm != 0) & (update_norm != 0), weight_norm / update_norm, 1)
    w = w - moments.lr * ratio * moments.update(w, m, v)
    return w, None, None, w, None


def _novograd(row: Row, g: Tensor, w: Tensor, m: Tensor, _: Any, t: Tensor) -> tuple[Tensor | None, ...]:
    moments, decoupled = _Moments(row, t), row.settings[5]
    inverse = 1 / (row.extra[0] / moments.bias2**0.5 + moments.eps)
    g = g * row.factor * ((1 - decoupled) * inverse + decoupled) + moments.early_decay * w
    m = (1 - moments.fade1) * m + moments.share * g
    w = w - moments.lr * (m / moments.bias1 * (decoupled * inverse + (1 - decoupled)) + moments.late_decay * w)
    return None, w, m, w, None


def _adagrad(row: Row, g: Tensor, w: Tensor, total: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    lr, eps, decay, decoupled = row.settings
    g = g * row.factor + (1 - decoupled) * decay * w
    total = total + g * g
    w = w - lr * (g / (total.sqrt() + eps) + decoupled * decay * w)
    return None, w, total, w


RULES = {
    "unscale": Rule(_unscale, sums=1),
    "axpby": Rule(_axpby),
    "copy": Rule(lambda row, source, _: (None, source)),
    "multiply": Rule(lambda row, x: (x * row.factor,)),
    "squared_norms": Rule(_squared_norms, sums=1),
    "count": Rule(lambda row, counter: (counter + 1,)),
    "sgd": Rule(_sgd, counter=4),
    "adam": Rule(_adam, counter=5),
    "early_adam": Rule(_early_adam, counter=5),
    "lamb_moments": Rule(_lamb_moments, sums=2, counter=4),
    "lamb_weights": Rule(_lamb_weights, counter=4),
    "novograd": Rule(_novograd, counter=4),
    "adagrad": Rule(_adagrad),
}
