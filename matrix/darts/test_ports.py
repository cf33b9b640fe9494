"""A naive port gives float32's gradients, or its first step warns with the remedy that does."""

import re

import pytest

import shim as amp
from examples.darts.search import flatten

from .ports import MAX_NORM, NewModel, OneModel
from .scenario import TINY, assert_agrees, small

CLIP = r"(Clip only the optimizer's own: clip_grad_norm_\(|Clip or edit the gradients of )amp\.master_params"
ASSIGN = r"Assign gradients of your own to amp\.master_params\(optimizer\), in float32"


def assert_right(given, start, level, names=("architecture", "weights")):
    expected = {"architecture": start.gradients[2], "weights": start.weight_gradient}
    expected["weights"] = expected["weights"] * MAX_NORM / expected["weights"].norm()
    for name in names:
        assert_agrees(given[name], expected[name], level)


@pytest.mark.parametrize(
    ("level", "shape", "remedies"),
    [
        ("O1", NewModel, {}),
        ("O2", NewModel, {"clip_masters": True}),
        ("O1", OneModel, {"clip_masters": True}),
        ("O2", OneModel, {"clip_masters": True, "assign_masters": True}),
    ],
)
def test_a_port_with_the_remedies_that_it_was_told_is_right_and_silent(level, shape, remedies, device):
    start = small(device)
    port = shape(start, level, **remedies)
    assert_right(port.step(), start, level)
    port.step()  # some warnings come a step late


@pytest.mark.parametrize(("level", "shape"), [("O2", NewModel), ("O1", OneModel), ("O2", OneModel)])
def test_clipping_the_models_parameters_warns_at_the_first_step(level, shape, device):
    start = small(device)
    with pytest.warns(UserWarning, match=CLIP):
        given = shape(start, level, assign_masters=True).step()
    assert_right(given, start, level, ["architecture"])
    # At O1 the architecture's scaled gradients swell the norm. At O2 the clip misses the masters.
    ratio = given["weights"].norm() / MAX_NORM
    assert ratio < 0.1 if level == "O1" else ratio > 2


@pytest.mark.parametrize("level", ["O2"])
def test_assigning_to_half_architecture_weights_warns_at_the_first_step(level, device):
    start = small(device)
    with pytest.warns(UserWarning, match=ASSIGN):
        given = OneModel(start, level, clip_masters=True).step()
    assert_right(given, start, level, ["weights"])
    assert not given["architecture"].any()


def overflow_once(port):
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0**30, "unskipped": 0}})
    port.step()
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 4096.0, "unskipped": 0}})


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_finite_direction_lets_the_weights_outlive_an_overflow(level, device):
    start = small(device)
    port = NewModel(start, level, clip_masters=True, finite_direction=True)
    overflow_once(port)
    assert amp.status(port.adam).steps_skipped == 1
    assert_right(port.step(), start, level)


@pytest.mark.parametrize("level", ["O2"])
def test_weights_that_were_moved_along_an_overflow_are_named_as_the_cause(level, device):
    port = NewModel(small(device, TINY), level, clip_masters=True, assign_masters=True)
    overflow_once(port)
    with pytest.warns(UserWarning, match="steps in a row were skipped") as caught:  # once for each optimizer
        for _ in range(40):
            port.step()
    assert not flatten(port.model.weights()).isfinite().all()
    assert amp.status(port.sgd).steps_taken == 0
    assert any(re.search("themselves are not finite, for stem.*nan_to_num", str(each.message)) for each in caught)
