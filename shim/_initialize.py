"""`amp._initialize.applier`, which scripts use to cast their own batches."""

from shim.core.nested.walk import map_tensors as applier

__all__ = ["applier"]
