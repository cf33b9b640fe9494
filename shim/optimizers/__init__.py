"""Apex's fused optimizers. Each works with or without `amp.initialize`, and its step never waits for the GPU."""

from shim.optimizers.fp16_optimizer import FP16_Optimizer
from shim.optimizers.fused_adagrad import FusedAdagrad
from shim.optimizers.fused_adam import FusedAdam
from shim.optimizers.fused_lamb import FusedLAMB
from shim.optimizers.fused_mixed_precision_lamb import FusedMixedPrecisionLamb
from shim.optimizers.fused_novograd import FusedNovoGrad
from shim.optimizers.fused_sgd import FusedSGD

__all__ = [
    "FP16_Optimizer",
    "FusedAdagrad",
    "FusedAdam",
    "FusedLAMB",
    "FusedMixedPrecisionLamb",
    "FusedNovoGrad",
    "FusedSGD",
]
