"""Scenario families, one a directory, and the harness that they share. See docs/matrix.md."""
