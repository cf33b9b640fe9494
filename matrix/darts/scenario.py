"""Searches under shim that start where the oracle's stands."""

from __future__ import annotations

import copy
import functools
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import shim as amp
from examples.darts.network import Network, Space
from examples.darts.search import ARCHITECTURE, Search, flatten
from shim.torch_private.versions import casting_loaded_state

from .oracle import Reference, reference

LEVELS = ("O0", "O1", "O2", "O3", "O4", "O5")
FORMS = ("plain", "registered")  #: of the architecture weights
#: The least cosine with float32 on the small networks. O3 has no masters to perturb, and bfloat16 has 8 bits.
COSINE = {"O0": 0.99999, "O1": 0.99, "O2": 0.99, "O3": 0.98, "O4": 0.97, "O5": 0.97}
SMALL = Space(channels=4, cells=2, nodes=2, partial=2)  #: a normal and a reduction cell, with every operation
TINY = replace(SMALL, nodes=1, operations=("skip", "dilated_3"))


@functools.cache
def small(device: str, space: Space = SMALL) -> Reference:
    return reference(space, device, size=8, batch=32, steps=15)


def full_size(device: str) -> Reference:
    """PC-DARTS as published, after 15 steps."""
    return reference(Space(), device, size=32, batch=64, steps=15)


def network(start: Reference, form: str) -> Network:
    with start.train[0].device:
        model = Network(replace(start.space, registered=form == "registered"))
    with torch.no_grad():
        for name, tensor in {**model.state_dict(), "alpha": model.alpha, "beta": model.beta}.items():
            tensor.copy_(start.state[name])
    return model


def resume(start: Reference, level: str, form: str, kind: type[Search] = Search, **options: Any) -> Search:
    search = kind(network(start, form), level, **options)
    with casting_loaded_state():  # to half, at O3
        search.sgd.load_state_dict(copy.deepcopy(start.sgd_state))
    return search


def architecture_gradient(search: Search, start: Reference, order: int) -> Tensor:
    """The gradient that Adam is given once the loss scale has settled. The architecture does not move."""
    seen = []
    search.adam.param_groups[0]["lr"] = 0.0
    with search.adam.register_step_pre_hook(
        lambda adam, args, kwargs: seen.append(flatten(tensor.grad for tensor in amp.master_params(adam)))
    ):
        for _ in range(16):
            if order == 1:
                search.first_order_step(*start.validation)
            else:
                search.second_order_step(start.train, start.validation)
            if not amp.status(search.adam, ARCHITECTURE).last_step_skipped:
                return seen[-1]
    raise RuntimeError(f"Every architecture step was skipped: {amp.status(search.adam, ARCHITECTURE)}")


def cosine(ours: Tensor, expected: Tensor) -> float:
    return torch.cosine_similarity(ours.double(), expected.double(), 0, eps=1e-30).item()


def assert_agrees(ours: Tensor, expected: Tensor, level: str) -> None:
    """In direction and in length: a cosine alone would pass a gradient that is still scaled."""
    assert (found := cosine(ours, expected)) >= COSINE[level], f"the cosine with float32 is {found}"
    assert 0.9 < (ratio := ours.norm() / expected.norm()) < 1.1, f"the gradient is {ratio} times float32's"
