"""matplotlib, as training scripts use it to turn a plot into an image."""

from __future__ import annotations

from typing import Any

from ..rule import Name, Rule


def _tostring_rgb(canvas: Any) -> bytes:
    pixels = bytearray(canvas.buffer_rgba())
    del pixels[3::4]
    return bytes(pixels)


RULES: list[Rule] = [
    Name("matplotlib.backends.backend_agg:FigureCanvasAgg.tostring_rgb", "3.10", _tostring_rgb),
]
