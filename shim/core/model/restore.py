"""Taking back what `prepare` did to a model."""

from __future__ import annotations

from torch import Tensor, nn

from shim.core import casts
from shim.core.casts import mixed
from shim.core.model import forward, prepare
from shim.core.model import state_dict as checkpoints
from shim.core.policy import HALVES
from shim.torch_private import modules as private


def restore(model: nn.Module) -> None:
    """Make `model`, and any prepared model in it, plain and float32. Its parameters stay the same objects.

    They get the values that `state_dict` would give. Their gradients are only widened, so they may still be scaled.
    Once no model needs them, the casts go off.
    """
    modules = list(model.modules())

    def widened(module: nn.Module, name: str, tensor: Tensor) -> Tensor | None:
        return checkpoints.full_precision(module, name, tensor) if tensor.dtype in HALVES else None

    was_cast = any(map(checkpoints.has_hooks, modules))
    prepare.convert(modules if was_cast else [], widened)
    for module in modules:
        checkpoints.remove_hooks(module)
        forward.unwrap(module)
        for _, tensor in private.floats(module):
            vars(tensor).pop(prepare.CAST, None)
            mixed.unmark(tensor)
    casts.cast_in_hooks(model.parameters(), wanted=False)
    for module in modules:
        casts.remove_model(module)
    forward.release_mixed_operands()
