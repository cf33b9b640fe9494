"""`apex.contrib.layer_norm`."""

from shim.contrib.layer_norm.layer_norm import FastLayerNorm

__all__ = ["FastLayerNorm"]
