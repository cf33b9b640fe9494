"""Verdicts on runs whose gradients are given, for cases that whole checks reach only with some seeds."""

import math
from types import SimpleNamespace

import pytest
import torch

from shim.check import symptoms
from shim.check.compare import Comparison


def run(cosines, perturbation):
    """One weight of two elements, whose gradient at each step has this cosine with (1, 0)."""
    one, steps = torch.ones(1), []
    for clock, cosine in enumerate(cosines):
        gradient = torch.tensor([[cosine, math.sqrt(1 - cosine**2)]])
        weight = dict(names=("alpha",), sizes=2 * one, weight_norms=one, largest=one, perturbation=perturbation)
        course = dict(optimizer="SGD", number=clock + 1, clock=clock, passes=[], overflowed=False, late=False)
        steps.append(SimpleNamespace(gradient=gradient, update=-gradient, edit=0 * gradient, **weight, **course))
    return SimpleNamespace(steps=steps, states=[SimpleNamespace(clock=0, values=((), ()), kept={})], start=START)


START = SimpleNamespace(layers={})


@pytest.mark.parametrize(("perturbation", "clocks"), [(3e-5, [1]), (1e-2, []), (math.inf, [])])
def test_noise_excuses_a_wrong_gradient_unless_it_comes_of_a_tiny_finite_difference(perturbation, clocks):
    """The first step agrees by luck, and by the second the noise has swamped the gradient."""
    level, reference, noise = (run(each, perturbation) for each in ([0.99, 0.3, 0.5], [1, 1, 1], [-0.5, 0.6, 0.4]))
    found = symptoms.find(Comparison(level, reference, [noise]), torch.finfo(torch.float16).eps)
    assert [symptom.clock for symptom in found] == clocks
