"""Casting networks, and moving values between their weights and float32 masters."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shim import kernels
from shim.apex_C import flatten, unflatten
from shim.torch_private.parallel import BatchNormBase

clip_grad_norm = nn.utils.clip_grad_norm_


def _half(value: Any) -> Any:
    return value.half() if isinstance(value, Tensor) and value.is_floating_point() else value


def _half_input(value: Any) -> Any:
    """Images often come as uint8. Wider integers are token ids, which float16 would spoil."""
    return value.half() if isinstance(value, Tensor) and value.dtype == torch.uint8 else _half(value)


class tofp16(nn.Module):
    """Casts a floating or uint8 input to float16."""

    def forward(self, input: Tensor) -> Tensor:
        return _half_input(input)


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Return all batch norms in `module` to float32."""
    for layer in module.modules():
        if isinstance(layer, BatchNormBase):
            layer.float()
    return module


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the floating parameters, gradients and buffers of `module` itself, not those of its children."""
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if tensor.is_floating_point():
            grad, tensor.grad = tensor.grad, None
            tensor.data = tensor.data.to(dtype)
            tensor.grad = None if grad is None else grad.to(dtype)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast all of `network` but its batch norms, in place."""
    for module in network.modules():
        if not isinstance(module, BatchNormBase):
            convert_module(module, dtype)
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
    return network


def network_to_half(network: nn.Module) -> nn.Sequential:
    """`network` in float16 with float32 batch norms, behind a layer that casts its input."""
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


class FP16Model(nn.Module):
    """Holds `network` in float16, batch norms aside, and casts its floating inputs and positional uint8 ones."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return self.network(*map(_half_input, inputs), **{name: _half(value) for name, value in kwargs.items()})


def to_python_float(t: Any) -> float:
    return t.item() if hasattr(t, "item") else t[0]


def prep_param_lists(model: nn.Module, flat_master: bool = False) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trainable parameters, and float32 masters for them: one each, or with `flat_master` one for all."""
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    copies = [weight.detach().to(torch.float32, copy=True) for weight in weights]
    if not flat_master:
        return weights, [nn.Parameter(copy) for copy in copies]
    master = nn.Parameter(flatten(copies))
    master.grad = torch.zeros_like(master)
    return weights, [master]


def _paired(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool
) -> tuple[list[Tensor], list[Tensor]]:
    weights, masters = list(model_params), list(master_params)
    if len(masters) != (1 if flat_master else len(weights)):
        raise ValueError(
            f"{len(weights)} parameters and {len(masters)} masters don't match with flat_master={flat_master}. "
            "Pass both lists of prep_param_lists, with the same flat_master."
        )
    return weights, masters


def make_room_for_grads(weights: Sequence[Tensor], masters: Sequence[Tensor]) -> tuple[list[Any], list[Any]]:
    """Give a gradient to exactly those masters whose weight has one. Returns the two lists of gradients."""
    for weight, master in zip(weights, masters, strict=True):
        if weight.grad is None:
            master.grad = None
        elif master.grad is None:
            master.grad = torch.empty_like(master)
    return [w.grad for w in weights if w.grad is not None], [m.grad for m in masters if m.grad is not None]


def model_grads_to_master_grads(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    weights, masters = _paired(model_params, master_params, flat_master)
    if flat_master:
        masters[0].grad = flatten([torch.zeros_like(w) if w.grad is None else w.grad for w in weights]).to(
            torch.float32, copy=True
        )
    else:
        kernels.copy(*make_room_for_grads(weights, masters))


def master_params_to_model_params(
    model_params: Iterable[Tensor], master_params: Iterable[Tensor], flat_master: bool = False
) -> None:
    weights, masters = _paired(model_params, master_params, flat_master)
    kernels.copy(unflatten(masters[0].detach(), weights) if flat_master else masters, weights)
