"""What Pillow gave before: the sizes of text, which are now bounding boxes, and images of no bits."""

from __future__ import annotations

from typing import Any


def getsize(
    font: Any, text: Any, direction: Any = None, features: Any = None, language: Any = None, stroke_width: int = 0
) -> tuple[int, int]:
    left, _, right, bottom = font.getbbox(text, direction=direction, features=features, language=language)
    return right - left + 2 * stroke_width, bottom + 2 * stroke_width


def textsize(draw: Any, text: Any, font: Any = None, spacing: int = 4, *args: Any, **kwargs: Any) -> tuple[int, int]:
    font = font or draw.getfont()
    sizes = [getsize(font, line, *args, **kwargs) for line in text.split("\n" if isinstance(text, str) else b"\n")]
    if len(sizes) == 1:
        return sizes[0]
    line_height = getsize(font, "A", *args, **kwargs)[1] + spacing
    return max(width for width, _ in sizes), len(sizes) * line_height - spacing


def posterize_to_black(posterize: Any, image: Any, bits: int) -> Any:
    return posterize(image, 1).point(lambda _: 0) if bits <= 0 else NotImplemented
