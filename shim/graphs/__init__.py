"""CUDA graphs and compiled models. The core never imports this package.

`amp.capture` is in step.py. `amp.speed_up` is the rest, and one call of a model goes through it in this order:

    model.py     leaves to Python what must run as written: hooks, transforms, a model on the CPU
    tracer.py    sends the shapes that keep coming (gate.py) through Dynamo, which guards all that the forward reads,
                 repeats its side effects, and calls a region for each stretch of tensor operations
    region.py    runs its stretch eagerly, then holds a contest (choosing.py) on copies of a real batch (trial.py)
    plan.py      finds a free capture (capture.py) for this shape and these weights
    replay.py    joins the replay to the script's autograd graph
"""

from __future__ import annotations

from typing import Any, TypeVar

from torch import nn

from shim.core.model.forward import forward_of
from shim.core.policy import OptionError

Model = TypeVar("Model", bound=nn.Module)


def speed_up(model: Model) -> Model:
    """Have `model` run in the fastest way that agrees with eager. It is changed in place, and returned.

    Nothing happens until the model has been called a few times. It then tries CUDA graphs, channels-last and Inductor
    on copies of a real batch, and prints what it chose, or why it stays eager. Copies and pickles of it are eager.

    Args:
        model: A model that has been through `amp.initialize`, or a wrapper of one such as DistributedDataParallel.
    """
    from shim.graphs.model import Runner  # it imports Dynamo, which takes a second or two

    if not isinstance(model, nn.Module):
        raise OptionError(f"amp.speed_up takes one model, but got a {type(model).__name__}. Call it on each model.")
    forwards = _outermost_forwards(model)
    if not forwards:
        raise OptionError(
            f"This {type(model).__name__} has not been through amp.initialize. Call that first, with enabled=True; "
            'opt_level="O0" keeps float32.'
        )
    for forward in forwards:
        forward.runner = forward.runner or Runner(forward.module_type.__name__)
    return model


def _outermost_forwards(model: nn.Module) -> list[Any]:
    forward = forward_of(model)
    return [forward] if forward else [found for child in model.children() for found in _outermost_forwards(child)]
