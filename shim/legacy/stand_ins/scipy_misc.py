"""The image functions of `scipy.misc`. They stretch anything that is not uint8 over 0 to 255."""

from __future__ import annotations

from typing import Any

import numpy as np


def _pillow() -> Any:
    from PIL import Image  # a bare `import scipy.misc` never needed it

    return Image


def bytescale(data: Any, cmin: Any = None, cmax: Any = None, high: int = 255, low: int = 0) -> Any:
    if data.dtype == np.uint8:
        return data
    if not 0 <= low <= high <= 255:
        raise ValueError(f"bytescale needs 0 <= low <= high <= 255, and got low={low}, high={high}.")
    least, most = data.min() if cmin is None else cmin, data.max() if cmax is None else cmax
    stretched = (data - least) * (float(high - low) / ((most - least) or 1)) + low
    return (np.clip(stretched, low, high) + 0.5).astype(np.uint8)


def fromimage(im: Any, flatten: bool = False, mode: str | None = None) -> Any:
    if mode is None and im.mode == "P":
        mode = "RGBA" if "transparency" in im.info else "RGB"
    im = im.convert(mode) if mode else im
    return np.array(im.convert("F") if flatten else im.convert("L") if im.mode == "1" else im)


def toimage(
    arr: Any,
    high: int = 255,
    low: int = 0,
    cmin: Any = None,
    cmax: Any = None,
    *,
    mode: str | None = None,
    channel_axis: int | None = None,
) -> Any:
    data = np.asarray(arr)
    if data.ndim == 2 and mode == "F":
        return _pillow().fromarray(data.astype(np.float32))
    if data.ndim == 3 and {3, 4} & set(data.shape):
        axis = data.shape.index(3 if 3 in data.shape else 4) if channel_axis is None else channel_axis
        data = np.moveaxis(data, axis, -1)
    elif data.ndim != 2:
        raise ValueError(f"An image has two dimensions, or three with 3 or 4 channels. This array is {data.shape}.")
    if mode not in ((None, "L", "P") if data.ndim == 2 else (None, "RGB", "RGBA", "YCbCr", "CMYK")):
        raise ValueError(f"shim does not restore mode={mode!r} for an array of {data.shape}. Use Image.fromarray.")
    usual = "L" if data.ndim == 2 else "RGB" if data.shape[2] == 3 else "RGBA"
    pixels = bytescale(data, cmin, cmax, high, low).tobytes()
    return _pillow().frombytes(usual if data.ndim == 2 else mode or usual, data.shape[1::-1], pixels)


def imread(name: Any, flatten: bool = False, mode: str | None = None) -> Any:
    with _pillow().open(name) as image:
        return fromimage(image, flatten, mode)


def imsave(name: Any, arr: Any, format: str | None = None) -> None:
    toimage(arr, channel_axis=2).save(name, format)


_FILTERS = dict(nearest=0, lanczos=1, bilinear=2, bicubic=3, cubic=3)


def imresize(arr: Any, size: Any, interp: str = "bilinear", mode: str | None = None) -> Any:
    """`size` is a percentage if it is an int, a fraction if it is a float, and else (height, width)."""
    image = toimage(arr, mode=mode)
    if np.isscalar(size):
        factor = size / 100 if isinstance(size, int | np.integer) else size  # type: ignore[operator]
        size = int(image.height * factor), int(image.width * factor)  # type: ignore[arg-type,operator]
    return fromimage(image.resize((size[1], size[0]), _FILTERS[interp]))


def imrotate(arr: Any, angle: float, interp: str = "bilinear") -> Any:
    return fromimage(toimage(arr).rotate(angle, _FILTERS[interp]))
