"""`apex.reparameterization`: weight normalization (Salimans and Kingma, arXiv:1602.07868) with a float32 norm.

`weight` gives way to the parameters `weight_g` and `weight_v`, as Apex's checkpoints name them. Torch's own
weight norm can't serve: its current form has other keys, and neither form can be computed by a parent's forward.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["WeightNorm", "apply_weight_norm", "remove_weight_norm"]

_HOOKS = "_weight_norms"


def _norm(weight: Tensor, dim: int | None) -> Tensor:
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    return wide.norm() if dim is None else torch.norm_except_dim(wide, 2, dim % weight.dim())


def _owner(module: nn.Module, path: str) -> tuple[nn.Module, str]:
    parent, _, name = path.rpartition(".")
    return module.get_submodule(parent), name


class WeightNorm:
    """A hook that computes the weight at `path` before each forward of `module`."""

    def __init__(self, module: nn.Module, path: str, dim: int | None) -> None:
        self.path, self.dim = path, dim
        owner, name = _owner(module, path)
        weight = getattr(owner, name)
        delattr(owner, name)
        for suffix, value in ("_g", _norm(weight, dim).to(weight.dtype)), ("_v", weight):
            owner.register_parameter(name + suffix, nn.Parameter(value.detach(), weight.requires_grad))
        setattr(owner, name, weight.detach())
        self._handle = module.register_forward_pre_hook(self)
        vars(module).setdefault(_HOOKS, {})[path] = self

    def compute_weight(self, module: nn.Module) -> Tensor:
        owner, name = _owner(module, self.path)
        length, direction = getattr(owner, f"{name}_g"), getattr(owner, f"{name}_v")
        return (direction * (length / _norm(direction, self.dim))).to(direction.dtype)

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        setattr(*_owner(module, self.path), self.compute_weight(module))

    def remove(self, module: nn.Module) -> None:
        owner, name = _owner(module, self.path)
        weight = nn.Parameter(self.compute_weight(module).detach(), getattr(owner, f"{name}_v").requires_grad)
        for suffix in "", "_g", "_v":
            delattr(owner, name + suffix)
        setattr(owner, name, weight)
        self._handle.remove()
        del vars(module)[_HOOKS][self.path]


def apply_weight_norm(module: nn.Module, name: str = "", dim: int | None = 0, hook_child: bool = True) -> nn.Module:
    """Split weights into a length and a direction, in place. Vectors and embeddings are left alone.

    Args:
        module: holds the weights, and is returned.
        name: a parameter's dotted name. By default, all.
        dim: each slice along this dimension gets a length of its own. None gives the tensor one.
        hook_child: compute a weight before the forward of the layer that owns it. False does so before that of
            `module`: once for all time steps of a recurrent cell, or for a layer that is never called itself.
    """
    for path in [name] if name else list(dict(module.named_parameters())):
        owner, own_name = _owner(module, path)
        if module.get_parameter(path).dim() > 1 and not isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            WeightNorm(*((owner, own_name) if hook_child else (module, path)), dim)
    return module


def remove_weight_norm(module: nn.Module, name: str = "", remove_all: bool = False) -> nn.Module:
    """Make normalized weights plain parameters again, with their present values.

    Args:
        module: holds the weights, and is returned.
        name: a weight's dotted name. By default, all.
        remove_all: take all, whatever `name` is.
    """
    found = [
        (part, hook)
        for prefix, part in module.named_modules()
        for path, hook in vars(part).get(_HOOKS, {}).items()
        if remove_all or name in ("", f"{prefix}.{path}".lstrip("."))
    ]
    if name and not remove_all and not found:
        raise ValueError(
            f"{name!r} has no weight norm in this {type(module).__name__}. Leave out `name` to remove all."
        )
    for part, hook in found:
        hook.remove(part)
    return module
