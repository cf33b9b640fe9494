"""What `initialize` does to a model: its dtypes, its `forward` and its `state_dict`."""
