"""The transforms from before torch had complex numbers. A last dimension of 2 holds the real and imaginary parts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def stft(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    names = ("n_fft", "hop_length", "win_length", "window", "center", "pad_mode", "normalized", "onesided")
    options = {**dict(zip((*names, "return_complex"), args, strict=False)), **kwargs}
    if options.get("return_complex") is not None or input.is_complex():
        return NotImplemented
    return torch.view_as_real(function(input, **{**options, "return_complex": True}))


def istft(function: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.is_complex() or input.shape[-1:] != (2,):
        return NotImplemented
    return function(_as_complex(input), *args, **kwargs)


def _as_complex(pairs: Tensor) -> Tensor:
    if pairs.shape[-1:] != (2,):
        raise RuntimeError(
            f"Expected a last dimension of 2, for real and imaginary parts, but got {list(pairs.shape)}."
        )
    return torch.complex(pairs[..., 0], pairs[..., 1])


def _options(signal_ndim: int, normalized: bool) -> dict[str, Any]:
    return {"dim": tuple(range(-signal_ndim, 0)), "norm": "ortho" if normalized else "backward"}


def _as_pairs(values: Tensor) -> Tensor:
    return torch.view_as_real(values.resolve_conj()).contiguous()


def fft(input: Tensor, signal_ndim: int, normalized: bool = False) -> Tensor:
    return _as_pairs(torch.fft.fftn(_as_complex(input), **_options(signal_ndim, normalized)))


def ifft(input: Tensor, signal_ndim: int, normalized: bool = False) -> Tensor:
    return _as_pairs(torch.fft.ifftn(_as_complex(input), **_options(signal_ndim, normalized)))


def rfft(input: Tensor, signal_ndim: int, normalized: bool = False, onesided: bool = True) -> Tensor:
    return _as_pairs((torch.fft.rfftn if onesided else torch.fft.fftn)(input, **_options(signal_ndim, normalized)))


def irfft(
    input: Tensor, signal_ndim: int, normalized: bool = False, onesided: bool = True, signal_sizes: Any = ()
) -> Tensor:
    values = _as_complex(input)
    sizes = list(signal_sizes or values.shape[-signal_ndim:])
    if onesided and not signal_sizes:
        sizes[-1] = 2 * sizes[-1] - 1  # unlike today's, the old default was the odd length
    return torch.fft.irfftn(values, sizes, **_options(signal_ndim, normalized)).contiguous()
