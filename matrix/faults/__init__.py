"""Faults planted in shim, to prove that the harness can fail."""
