"""Verdicts on runs whose gradients are given, for cases that whole checks reach only with some seeds."""

import contextlib
import math
from types import SimpleNamespace

import pytest
import torch

import shim as amp
from shim.check import symptoms
from shim.check.compare import Comparison
from shim.check.probe.first_forward import PerturbationWatcher
from shim.check.trace import Perturbation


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


@pytest.mark.parametrize(
    ("perturbation", "clocks"),
    [(Perturbation(3e-5), [1]), (Perturbation(3e-5, True), []), (Perturbation(1e-2), []), (Perturbation(), [])],
)
def test_noise_excuses_a_wrong_gradient_unless_half_precision_lost_a_finite_difference(perturbation, clocks):
    """The first step agrees by luck, and by the second the noise has swamped the gradient."""
    level, reference, noise = (run(each, perturbation) for each in ([0.99, 0.3, 0.5], [1, 1, 1], [-0.5, 0.6, 0.4]))
    found = symptoms.find(Comparison(level, reference, [noise]), torch.finfo(torch.float16).eps)
    assert [symptom.clock for symptom in found] == clocks


@pytest.mark.parametrize(
    ("level", "block", "is_float32"),
    [("O1", contextlib.nullcontext, False), ("O1", amp.disable_casts, True), ("O2", amp.disable_casts, False)],
)
def test_a_perturbation_knows_whether_its_forward_pass_was_float32(level, block, is_float32):
    model = amp.initialize(torch.nn.Linear(2, 2), opt_level=level, verbosity=0)
    with contextlib.closing(PerturbationWatcher(lambda: [model])) as watcher, block():
        for value in (1, 2):
            model.weight.data.fill_(value)
            model(torch.ones(2))
    assert watcher.take() == (0.5, is_float32)
