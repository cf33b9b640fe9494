"""One file a library, each with a list `RULES`. Only `torch.py` and `numpy.py` may import their library."""
