"""The cross product of models, losses, optimizers, opt levels and overflows."""
