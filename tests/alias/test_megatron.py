"""Megatron-LM picks a norm class that refuses RMS norms wherever `apex` imports."""

import copy
import sys
from types import SimpleNamespace

import torch
from torch import nn

from shim.legacy.rules import megatron


def test_an_rms_model_gets_the_norm_that_it_has_without_apex(monkeypatch):
    class FusedLayerNorm(nn.LayerNorm):
        def __init__(self, config, hidden_size, eps):
            assert config.normalization == "LayerNorm"
            super().__init__(hidden_size, eps)

    fallback = SimpleNamespace(WrappedTorchNorm=lambda config, hidden_size, eps: nn.RMSNorm(hidden_size, eps))
    monkeypatch.setitem(sys.modules, "megatron.core.transformer.torch_norm", fallback)
    monkeypatch.setattr(megatron, "note", (notes := []).append)
    megatron.RULES[0].apply(SimpleNamespace(FusedLayerNorm=FusedLayerNorm))
    for kind, expected, count in ("LayerNorm", [-1.0, 1.0], 0), ("RMSNorm", [0.2, 1.4], 1):
        norm = FusedLayerNorm(config=SimpleNamespace(normalization=kind), hidden_size=2, eps=0.0)
        torch.testing.assert_close(copy.deepcopy(norm)(torch.tensor([1.0, 7.0])), torch.tensor(expected))
        assert len(notes) == count
