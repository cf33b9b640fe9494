"""Apex's fused optimizers. Each works with or without `amp.initialize`, and its step never waits for the GPU."""

from shim.optimizers.fused_adagrad import FusedAdagrad
from shim.optimizers.fused_adam import FusedAdam
from shim.optimizers.fused_lamb import FusedLAMB
from shim.optimizers.fused_novograd import FusedNovoGrad
from shim.optimizers.fused_sgd import FusedSGD

__all__ = ["FusedAdagrad", "FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedSGD"]
