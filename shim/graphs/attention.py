"""Attention as it was written out before PyTorch had a kernel for it, and that kernel in its place."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx

from shim.core.policy import HALVES
from shim.graphs import rewrites
from shim.torch_private.compiler import example

_PRODUCTS = (torch.matmul, operator.matmul, "matmul")
_SOFTMAXES = (torch.softmax, F.softmax, "softmax")
_CASTS = ("to", "type", "type_as", "float", "half")


@dataclass
class Attention:
    """`dropout(softmax(query @ keys * scale + bias)) @ values`, where nothing else reads the steps in between."""

    steps: list[fx.Node]  #: from the first product to the second
    scale: float = 1.0
    biases: list[fx.Node] = field(default_factory=list)
    dropout: fx.Node | None = None
    rate: float = 0.0

    def follow(self, *targets: Any) -> Any:
        """Take the next step, if it is one of these operations."""
        last = self.steps[-1]
        user = next(iter(last.users)) if len(last.users) == 1 else None
        if user is None or user.target not in targets or user.args[:1] != (last,) or last in user.args[1:]:
            return None
        if user.target not in _PRODUCTS and str(example(user).shape) != str(example(last).shape):  # adds no guard
            return None
        self.steps.append(user)
        return user


def _match(product: fx.Node) -> Attention | None:
    found = Attention([product])
    while step := found.follow(operator.mul, operator.truediv):
        if not isinstance(step.args[1], int | float) or step.args[1] <= 0:
            return None
        found.scale = step.target(found.scale, step.args[1])
    while step := found.follow(operator.add):
        if getattr(example(step.args[1]), "requires_grad", True) or not example(step.args[1]).is_floating_point():
            return None
        found.biases.append(step.args[1])
    found.follow(*_CASTS)
    if not (step := found.follow(*_SOFTMAXES)) or step.kwargs.get("dim", [*step.args, None][1]) not in (-1, 3):
        return None
    found.follow(*_CASTS)
    if step := found.follow(F.dropout):
        found.dropout, found.rate = step, rewrites.dropout_rate(*step.args, **step.kwargs)
    if not found.follow(*_PRODUCTS) or not isinstance(found.rate, int | float):
        return None
    operands = [example(node) for node in (*product.args, *found.steps[-1].args[1:])]
    is_usual = len(operands) == 3 and all(operand.dim() == 4 for operand in operands)
    return found if is_usual and example(found.steps[-1]).dtype == example(product).dtype else None


def found_in(module: fx.GraphModule) -> list[Attention]:
    products = [node for node in module.graph.nodes if node.target in _PRODUCTS and example(node).dtype in HALVES]
    return [found for found in map(_match, products) if found and _reads_stay_valid(found)]


def _reads_stay_valid(found: Attention) -> bool:
    """The kernel reads its operands at the last step, so nothing in between may change a tensor in place."""
    node = found.steps[0]
    while node is not found.steps[-1]:
        node = node.next
        name = rewrites.name_of(node)
        if name.endswith("_") or name in ("setitem", "iadd", "isub", "imul", "itruediv") or "out" in node.kwargs:
            return False
    return True


def fused(module: fx.GraphModule) -> fx.GraphModule:
    """Its dropout draws other masks than the written-out form."""
    module = rewrites.copied(module)
    for found in found_in(module):
        first, last = found.steps[0], found.steps[-1]
        options = example(first).dtype, found.scale, found.rate
        rewrites.substitute(last, _attend, [*first.args, last.args[1], *found.biases], *options)
        for step in reversed(found.steps[:-1]):
            module.graph.erase_node(step)
    module.recompile()
    return module


def _attend(operands: list[Any], dtype: torch.dtype, scale: float, rate: float) -> Any:
    query, keys, values = (operand.to(dtype) for operand in operands[:3])
    bias = None
    if biases := operands[3:]:  # a float32 mask's least value would become infinite
        bias = sum(biases[1:], biases[0]).clamp(min=torch.finfo(dtype).min).to(dtype)
    return F.scaled_dot_product_attention(query, keys.transpose(-1, -2), values, bias, rate, scale=scale)


def without_dropout(module: fx.GraphModule) -> fx.GraphModule:
    """With no dropout inside attention, the two forms can be compared."""
    module = rewrites.copied(module)
    for found in found_in(module):
        if found.dropout is not None:
            found.dropout.replace_all_uses_with(found.dropout.args[0])  # type: ignore[arg-type]
            module.graph.erase_node(found.dropout)
    module.recompile()
    return module
