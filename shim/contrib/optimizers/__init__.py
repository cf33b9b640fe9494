"""`apex.contrib.optimizers`, where the optimizers of 2019 moved to."""

from shim.contrib.optimizers.fused_adam import FusedAdam
from shim.optimizers import FP16_Optimizer, FusedLAMB

__all__ = ["FP16_Optimizer", "FusedAdam", "FusedLAMB"]
