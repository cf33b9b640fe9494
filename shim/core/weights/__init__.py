"""Half weights and their float32 masters."""
