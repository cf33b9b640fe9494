"""Line plots with a logarithmic axis, as SVG that the page's style sheet colours."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from html import escape

_WIDTH, _HEIGHT = 330, 170
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 320, 10, 134
_CEILING = 2.0**128

Curve = Sequence[tuple[int, float]]  #: steps and values


def _ticks(low: float, high: float, base: int) -> list[float]:
    """At most five, which span the values: powers of `base`, or even steps where they are close to 1."""
    reach = next((each for each in (0.002, 0.01, 0.05, 0.2, 0.5) if 1 - each <= low and high <= 1 + each), None)
    if reach and base == 2:
        return [1 - reach, 1, 1 + reach]
    first, last = math.floor(math.log(low, base) + 1e-9), math.ceil(math.log(high, base) - 1e-9)
    first, last = (first - 1, last + 1) if first == last else (first, last)
    stride = math.ceil((last - first) / 4)
    return [float(base) ** power for power in range(first, last + stride, stride)]


def _parts(curves: dict[str, Curve], base: int) -> Iterator[str]:
    steps, values = zip(*(point for curve in curves.values() for point in curve), strict=True)
    ticks, first, last = _ticks(min(values), max(values), base), min(steps), max(steps)

    def x(step: float) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (step - first) / max(last - first, 1), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * math.log(value / ticks[0]) / math.log(ticks[-1] / ticks[0]), 1)

    for tick in ticks:
        label = f"{tick:g}" if 1 <= tick < 1e6 else f"{tick:.3g}"
        yield f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(tick) + 4}" text-anchor="end">{label}</text>'
    for step in {first, (first + last) // 2, last}:
        yield f'<text x="{x(step)}" y="{_BOTTOM + 15}" text-anchor="middle">{step}</text>'
    yield f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_BOTTOM + 30}" text-anchor="middle">step</text>'
    for style, curve in curves.items():
        yield f'<polyline class="{style}" points="{" ".join(f"{x(step)},{y(value)}" for step, value in curve)}"/>'
        for step, value in curve:
            hint = f"<title>step {step}: {value:.4g}</title>"
            yield f'<circle class="{style}" cx="{x(step)}" cy="{y(value)}" r="2">{hint}</circle>'


def plot(title: str, curves: dict[str, Curve], base: int, floor: float) -> str:
    """`curves` are by CSS class. Values below `floor` are drawn there, and those that are not finite are left out."""
    curves = {
        style: [(step, min(max(value, floor), _CEILING)) for step, value in curve if math.isfinite(value)]
        for style, curve in curves.items()
    }
    caption = f"<figcaption>{escape(title)}</figcaption>"
    if not any(curves.values()):
        return f"<figure>{caption}<p>No finite value.</p></figure>"
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    return f"<figure>{caption}{opening}{''.join(_parts(curves, base))}</svg></figure>"
