"""Each family's `model_urls`, as an attribute named after its module, with "__" for a dot."""

from __future__ import annotations

import importlib

from torchvision import models

_FIRST = ("IMAGENET1K_V1", "COCO_V1", "COCO_WITH_VOC_LABELS_V1")
_OLD_KEYS = {"inception_v3": "inception_v3_google"}


def _key(model: str, family: str) -> str:
    if family == "shufflenetv2":
        return model.replace("_v2", "v2")[::-1].replace("_", ".", 1)[::-1]
    return f"{model}_coco" if "__" in family else _OLD_KEYS.get(model, model)


def __getattr__(family: str) -> dict[str, str]:
    if family.startswith("_"):
        raise AttributeError(family)
    module = importlib.import_module(f"torchvision.models.{family.replace('__', '.')}")
    weights = {name: list(models.get_model_weights(name)) for name in models.list_models() if name in module.__all__}
    return {_key(name, family): one.url for name, each in weights.items() for one in each if one.name in _FIRST}
