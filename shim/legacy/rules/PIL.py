"""Pillow, since 6."""

from __future__ import annotations

from ..rule import Call, Name, Rule

_FILTERS = dict(ANTIALIAS="LANCZOS", CUBIC="BICUBIC", LINEAR="BILINEAR")

RULES: list[Rule] = [
    Name("PIL:PILLOW_VERSION", "9.0", "PIL:__version__"),
    *(Name(f"PIL.Image:{old}", "10.0", f"PIL.Image:{new}") for old, new in _FILTERS.items()),
    *(Name(f"PIL.ImageFont:{kind}.getsize", "10.0", ".PIL:getsize") for kind in ("FreeTypeFont", "ImageFont")),
    *(Name(f"PIL.ImageDraw:ImageDraw.{name}", "10.0", ".PIL:textsize") for name in ("multiline_textsize", "textsize")),
    Call("PIL.ImageOps:posterize", "13.0", "`bits=0`, which gives a black image", ".PIL:posterize_to_black"),
]
