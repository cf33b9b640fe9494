"""The private names of torch that the rules for old scripts use, restore or repair. Most are written as targets."""

from __future__ import annotations

import torch
from torch import Tensor

LOADER_ITERATOR = "torch.utils.data.dataloader:_BaseDataLoaderIter"
SHARED_BATCHES = "torch.utils.data.dataloader:_use_shared_memory"
CONVOLUTION = "torch.nn.modules.conv:_ConvNd"

#: Checks the masks of every attention and transformer module.
ATTENTION_MASK = "torch.nn.functional:_canonical_mask"

#: Modules and names that scripts import, with the release that they are gone by and their place today.
MOVED_MODULES = {
    "torchvision.transforms.functional_pil": ("0.17", "torchvision.transforms._functional_pil"),
    "torchvision.transforms.functional_tensor": ("0.17", "torchvision.transforms._functional_tensor"),
}
MOVED_NAMES = {
    "torch._utils:_accumulate": ("2.4", "itertools:accumulate"),
    "torch.hub:_download_url_to_file": ("1.12", "torch.hub:download_url_to_file"),
    "torch.nn.modules.linear:_LinearWithBias": ("1.9", "torch.nn:Linear"),
    "torch.nn.modules.utils:container_abcs": ("1.12", "collections.abc"),
    "torch.optim.lr_scheduler:ReduceLROnPlateau.is_better": (
        "2.11",
        "torch.optim.lr_scheduler:ReduceLROnPlateau._is_better",
    ),
    "torch.utils.data.dataloader:_DataLoaderIter": ("1.2", LOADER_ITERATOR),
    "torch.utils.data.dataloader:pin_memory_batch": ("1.1", "torch.utils.data._utils.pin_memory:pin_memory"),
    "torch.utils.model_zoo:_download_url_to_file": ("1.1", "torch.hub:download_url_to_file"),
}
#: TorchScript's entry points, by the module of `torch.jit` that still has them.
TORCHSCRIPT = {
    "_async": ("fork", "wait"),
    "_freeze": ("freeze", "optimize_for_inference"),
    "_fuser": ("set_fusion_strategy",),
    "_script": ("interface", "script", "script_method"),
    "_serialization": ("load", "save"),
    "_trace": ("trace", "trace_module"),
}
#: Decorators that marked code for TorchScript, and returned it as it was.
MARKERS = [f"torch._jit_internal:{name}" for name in ("weak_module", "weak_script", "weak_script_method")]


def viewed(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def is_unshared(tensor: Tensor) -> bool:
    """Whether nothing else can see this tensor's memory, apart from the tensor that it is a view of."""
    storage = tensor.untyped_storage()
    saves_itself = hasattr(type(tensor.grad_fn), "_saved_result")  # for the backward pass, which only reads it
    expected = 2 + (tensor._base is not None) + saves_itself  # the two are `tensor` and `storage`
    # Memory that numpy, a file or another process also holds can't be resized.
    return storage.resizable() and torch._C._storage_Use_Count(storage._cdata) <= expected
