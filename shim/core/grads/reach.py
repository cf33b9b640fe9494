"""Which tensors a backward pass from a loss would give gradients to."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator

from torch import Tensor


def leaves_under(loss: Tensor) -> Iterator[Tensor]:
    """Nearest first, so that a search for a trained tensor ends early. Reentrant checkpoints hide what is in them."""
    if loss.grad_fn is None:
        yield from [loss] if loss.requires_grad else []
        return
    nodes, seen = deque([loss.grad_fn]), {loss.grad_fn}
    while nodes:
        node = nodes.popleft()
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            yield leaf
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
