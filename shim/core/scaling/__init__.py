"""The loss scale, and the skipping of steps after an overflow."""
