"""Optimizers' updates on shim's kernels."""
