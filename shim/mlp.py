"""`apex.mlp`, on torch's linear layers."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["MLP", "MlpFunction", "mlp_function"]

#: In the order of Apex's numbers for them.
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": torch.relu_,
    "sigmoid": torch.sigmoid,
}


def mlp_function(bias: int, activation: int, input: Tensor, *parameters: Tensor) -> Tensor:
    """Linear layers in a row, each followed by the activation.

    Args:
        bias: whether the layers have biases.
        activation: 0 for none, 1 for ReLU, 2 for the sigmoid.
        input: a batch of vectors.
        *parameters: all the weights, then all the biases.
    """
    layers, activate = len(parameters) // (2 if bias else 1), list(_ACTIVATIONS.values())[activation]
    for i in range(layers):
        input = activate(F.linear(input, parameters[i], parameters[layers + i] if bias else None))
    return input


class MlpFunction:
    """Stands in for Apex's autograd function, of which scripts only call `apply`."""

    apply = staticmethod(mlp_function)


class MLP(nn.Module):
    """Linear layers in a row, with parameters named `weight_0`, `bias_0` and so on.

    Args:
        mlp_sizes: the size of the input, then that of each layer's output.
        bias: give each layer a bias.
        activation: "relu", "sigmoid" or "none". It follows every layer, the last one too.
    """

    def __init__(self, mlp_sizes: Sequence[int], bias: bool = True, activation: str = "relu") -> None:
        super().__init__()
        if activation not in _ACTIVATIONS:  # a TypeError, as in Apex
            raise TypeError(f"MLP: activation={activation!r} is not valid. The choices are {list(_ACTIVATIONS)}.")
        self.mlp_sizes, self.num_layers = list(mlp_sizes), len(mlp_sizes) - 1
        self.bias, self.activation = int(bool(bias)), list(_ACTIVATIONS).index(activation)
        for i, (inputs, outputs) in enumerate(pairwise(mlp_sizes)):
            self.register_parameter(f"weight_{i}", nn.Parameter(torch.empty(outputs, inputs)))
            if bias:
                self.register_parameter(f"bias_{i}", nn.Parameter(torch.empty(outputs)))
        self.reset_parameters()

    @property
    def weights(self) -> list[Tensor]:
        return [getattr(self, f"weight_{i}") for i in range(self.num_layers)]

    @property
    def biases(self) -> list[Tensor]:
        return [getattr(self, f"bias_{i}") for i in range(self.num_layers * self.bias)]

    def reset_parameters(self) -> None:
        for weight in self.weights:
            nn.init.xavier_normal_(weight)
        for bias in self.biases:
            nn.init.normal_(bias, std=len(bias) ** -0.5)

    def forward(self, input: Tensor) -> Tensor:
        return mlp_function(self.bias, self.activation, input, *self.weights, *self.biases)

    def extra_repr(self) -> str:
        return f"{self.mlp_sizes}, bias={bool(self.bias)}, activation={list(_ACTIVATIONS)[self.activation]}"
