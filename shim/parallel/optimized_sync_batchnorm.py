"""Apex had two SyncBatchNorm classes, and scripts import from either module."""

from shim.parallel.sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
