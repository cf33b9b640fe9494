"""transformers, as the training scripts of its versions 2 to 4 use it."""

from __future__ import annotations

from ..rule import Call, Name, Rule

RULES: list[Rule] = [
    Name("transformers:AdamW", "4.50", ".transformers:AdamW", "its own arithmetic, on shim's kernels"),
    Name("transformers.optimization:AdamW", "4.50", ".transformers:AdamW", "its own arithmetic, on shim's kernels"),
    Call(
        "transformers.modeling_utils:PreTrainedModel.from_pretrained",
        "4.35",
        "the path of a `pytorch_model.bin` that was saved as safetensors",
        ".transformers:from_folder",
        first=True,
    ),
]
