"""`apex.multi_tensor_apply`: the calling convention of the operations in `amp_C`."""

from shim.multi_tensor_apply.multi_tensor_apply import MultiTensorApply

__all__ = ["MultiTensorApply", "multi_tensor_applier"]

multi_tensor_applier = MultiTensorApply(65536)
