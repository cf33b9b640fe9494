"""Gradients, from backward until the step."""
