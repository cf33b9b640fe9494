"""Call forms and methods that `torch.nn` has dropped."""

from __future__ import annotations

import inspect
import numbers
from typing import Any

import torch
from torch import Tensor


def convolution(init: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(init).bind_partial(*args, **kwargs)
    if call.arguments.get("padding_mode", "zero") != "zero":
        return NotImplemented
    call.arguments["padding_mode"] = "zeros"
    return init(*call.args, **call.kwargs)


def conv2d_forward(layer: Any, input: Tensor, weight: Tensor) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        input = torch.nn.functional.pad(input, [side for side in reversed(padding) for _ in "lr"], layer.padding_mode)
        padding = 0
    return torch.conv2d(input, weight, layer.bias, layer.stride, padding, layer.dilation, layer.groups)


def recurrent(init: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(init).bind_partial(*args, **kwargs)
    whole = {name: value for name, value in call.arguments.items() if isinstance(value, numbers.Integral)}
    changes = {name: int(value) for name, value in whole.items() if not isinstance(value, int)}
    call.arguments.update(changes)
    return init(*call.args, **call.kwargs) if changes else NotImplemented


def check_input(cell: Any, input: Tensor) -> None:
    if input.size(1) != cell.input_size:
        raise RuntimeError(f"The input has {input.size(1)} features, and the cell takes {cell.input_size}.")


def check_hidden(cell: Any, input: Tensor, hx: Tensor, hidden_label: str = "") -> None:
    expected = input.size(0), cell.hidden_size
    if hx.shape[:2] != expected:
        raise RuntimeError(f"hidden{hidden_label} has the shape {tuple(hx.shape)}, and should have {expected}.")


def same_shape(function: Any, input: Tensor, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.shape == target.shape or input.squeeze().shape != target.squeeze().shape:
        return NotImplemented
    return function(input, target.reshape(input.shape), *args, **kwargs)
