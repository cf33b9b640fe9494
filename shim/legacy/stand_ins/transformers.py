"""Names and call forms that transformers has dropped."""

from __future__ import annotations

import importlib
import os
from typing import Any

from ...alias.finder import import_shim


def __getattr__(name: str) -> Any:
    if name != "AdamW":
        raise AttributeError(name)
    import_shim()
    return importlib.import_module("shim.optimizers.transformers_adamw").AdamW


def from_folder(function: Any, cls: type, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
    path = str(pretrained_model_name_or_path)
    folder, name = os.path.split(path)
    saved = (os.path.join(folder, each) for each in ("model.safetensors", "model.safetensors.index.json"))
    if name != "pytorch_model.bin" or os.path.exists(path) or not any(map(os.path.isfile, saved)):
        return NotImplemented
    return function(cls, folder or ".", *args, **kwargs)
