"""Tensors inside containers and batch objects."""
