"""The functions inside `torch.distributed.checkpoint` that name optimizer state and that fill a state dict."""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

_PACKAGE = "torch.distributed.checkpoint"

#: In `naming()`. Each takes a model and a tuple of optimizers, and looks their parameters up in the model.
OPTIMIZER_ENTRIES = ("_get_optim_state_dict", "_load_optim_state_dict")
#: In `naming()`. It takes an optimizer, and makes its state by a step with zero gradients.
STATE_MAKER = "_init_optim_state"
#: In `loading()`. It reads a checkpoint into the tensors of its `state_dict`.
READER = "_load_state_dict"


def is_imported() -> bool:
    return _PACKAGE in sys.modules


def naming() -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}.state_dict")


def loading() -> ModuleType:
    return importlib.import_module(f"{_PACKAGE}.state_dict_loader")
