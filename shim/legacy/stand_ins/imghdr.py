"""`imghdr`, for the formats that data sets come in."""

from __future__ import annotations

import os
import re
from typing import Any

_SIGNATURES = dict(
    jpeg=rb".{6}(JFIF|Exif)|\xff\xd8\xff\xdb",
    png=rb"\x89PNG\r\n\x1a\n",
    gif=rb"GIF8[79]a",
    tiff=rb"MM|II",
    pbm=rb"P[14]\s",
    pgm=rb"P[25]\s",
    ppm=rb"P[36]\s",
    bmp=rb"BM",
    webp=rb"RIFF.{4}WEBP",
    exr=rb"v/1\x01",
)


def what(file: Any, h: bytes | None = None) -> str | None:
    if h is None and isinstance(file, str | os.PathLike):
        with open(file, "rb") as opened:
            return what(opened)
    if h is None:
        start, h = file.tell(), file.read(32)
        file.seek(start)
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, h or b"", re.DOTALL)), None)
