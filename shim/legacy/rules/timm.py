"""timm, since 0.3."""

from __future__ import annotations

from ..rule import Name, Rule, resolve


def _pil_interp(method: str) -> object:
    known = method in ("bicubic", "lanczos", "hamming")
    return resolve(f"PIL.Image:{method.upper() if known else 'BILINEAR'}")


RULES: list[Rule] = [
    Name("timm.data.transforms:_pil_interp", "0.5", _pil_interp),
]
