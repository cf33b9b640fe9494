"""Layers and helpers that torchvision has dropped."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from PIL import Image
from torch import Tensor, nn
from torch.hub import tqdm
from torchvision import ops
from torchvision.transforms import functional

from .. import callers

_FILTERS = ("NEAREST", "BILINEAR", "BICUBIC", "LANCZOS", "HAMMING", "BOX")
FILTER_NAMES = {int(getattr(Image, name)): f"PIL.Image.{name}" for name in _FILTERS}


class ConvBNActivation(ops.Conv2dNormActivation):
    def __init__(
        self,
        in_planes: int,
        out_planes: int,
        kernel_size: int = 3,
        stride: int = 1,
        groups: int = 1,
        norm_layer: Any = None,
        activation_layer: Any = None,
        dilation: int = 1,
    ) -> None:
        norm, activation = norm_layer or nn.BatchNorm2d, activation_layer or nn.ReLU6
        super().__init__(in_planes, out_planes, kernel_size, stride, None, groups, norm, activation, dilation)


class SqueezeExcitation(ops.SqueezeExcitation):
    def __init__(self, input_channels: int, squeeze_factor: int = 4) -> None:
        wanted = input_channels // squeeze_factor
        channels = max(8, (wanted + 4) // 8 * 8)  # the nearest multiple of 8 that loses under a tenth
        super().__init__(input_channels, channels + 8 * (channels < 0.9 * wanted), scale_activation=nn.Hardsigmoid)


def makedir_exist_ok(dirpath: str) -> None:
    os.makedirs(dirpath, exist_ok=True)


def gen_bar_updater() -> Callable[[int, int, int], None]:
    bar = tqdm(total=None)

    def update(count: int, block_size: int, total_size: int) -> None:
        bar.total = bar.total or total_size or None
        bar.update(count * block_size - bar.n)

    return update


def new_empty_tensor(x: Tensor, shape: Any) -> Tensor:
    return x.new_empty(shape)


def output_size(dim: int, input: Tensor, size: Any, scale_factor: Any) -> Any:
    if size is not None:
        return size
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor] * dim
    return [int(length * factor) for length, factor in zip(input.shape[2:], factors, strict=True)]


def save(function: Any, *args: Any, **kwargs: Any) -> Any:
    order = ("tensor", "filename", "nrow", "padding", "normalize", "range", "scale_each", "pad_value", "format")
    named = dict(zip(order, args, strict=False))
    is_old = isinstance(named.get("nrow"), int) or "filename" in kwargs
    if not is_old or len(args) > len(order) or named.keys() & kwargs or "fp" in kwargs:
        return NotImplemented
    named.update(kwargs)
    return function(fp=named.pop("filename"), **named)


class _Jitter(tuple[Any, ...]):
    """Today's order and four factors, which can also be called as the transform that they used to be."""

    used: Callable[[], None]

    def __call__(self, image: Any) -> Any:
        self.used()
        order, *factors = self
        for index in order:
            if factors[index] is not None:
                name = ("brightness", "contrast", "saturation", "hue")[index]
                image = getattr(functional, f"adjust_{name}")(image, factors[index])
        return image

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)  # so that a pickle opens without shim


def jitter(function: Any, used: Callable[[], None], /, *args: Any, **kwargs: Any) -> Any:
    drawn = function(*args, **kwargs)
    if not callers.is_script():
        return drawn
    transform = _Jitter(drawn)
    transform.used = used
    return transform
