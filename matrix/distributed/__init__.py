"""Training on several ranks, against plain PyTorch on the joined batch."""
