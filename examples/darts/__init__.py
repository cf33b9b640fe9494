"""A differentiable architecture search: the network, its data and its training steps."""
