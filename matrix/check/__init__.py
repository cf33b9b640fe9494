"""Proofs for `shim check`: it finds planted faults, and raises no alarm on scripts that train correctly."""
