"""Megatron-LM, which takes another path as soon as `apex` imports."""

from __future__ import annotations

from ..rule import Rule, resolve
from ..summary import note

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _OtherNorms(Rule):
    """With Apex, Megatron builds a model's last norm from a class that refuses all but layer norms."""

    def change(self, owner: Any) -> None:
        label = self.label

        def new(cls: type, config: Any = None, *args: Any, **kwargs: Any) -> Any:
            if cls is not owner or getattr(config, "normalization", "LayerNorm") == "LayerNorm":
                return object.__new__(cls)
            note(label)
            return resolve("megatron.core.transformer.torch_norm:WrappedTorchNorm")(config, *args, **kwargs)

        owner.__new__ = staticmethod(new)


RULES: list[Rule] = [
    _OtherNorms(
        "megatron.core.fusions.fused_layer_norm:FusedLayerNorm.__new__",
        "0.10",
        "for a model with RMS norms, the layer that it gets without Apex",
    ),
]
