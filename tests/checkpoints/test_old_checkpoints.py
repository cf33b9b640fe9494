"""Checkpoints that any released version wrote still load, and training goes on as it did then."""

import copy
from pathlib import Path

import pytest
import torch

import shim as amp
from tests.checkpoints import write
from tests.faults.runs import TOLERANCE, assert_near, assert_same

FILES = sorted(Path(__file__).parent.glob("*.pt"))


def test_this_version_has_left_its_checkpoints():
    assert f"{amp.__version__}.pt" in [file.name for file in FILES], "run python -m tests.checkpoints.write"


@pytest.fixture(scope="module", params=FILES, ids=lambda file: file.stem)
def recording(request):
    return torch.load(request.param, weights_only=True)


@pytest.mark.parametrize("load_first", [True, False])
@pytest.mark.parametrize("name", write.OPTIMIZERS)
@pytest.mark.parametrize("level", write.LEVELS)
def test_training_continues_to_the_recorded_values(recording, level, name, load_first, device):
    case = recording["cases"][f"{level}-{name}"]
    saved = case["saved"]
    model, optimizer = write.build(name, device)
    if not load_first:
        write.initialize(model, optimizer, level)
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(copy.deepcopy(saved["optimizer"]))  # torch would train these very tensors
    write.initialize(model, optimizer, level)
    amp.load_state_dict(saved["amp"])
    assert_same({key: value.to("cpu") for key, value in model.state_dict().items()}, saved["model"])

    write.train(model, optimizer, [(x.to(device), y.to(device)) for x, y in recording["batches"]])
    actual, expected = (
        {key: value.to("cpu") - saved["model"][key] for key, value in end.items()}
        for end in (model.state_dict(), case["model"])
    )
    assert_near(actual, expected, TOLERANCE[level])
    assert amp.state_dict() == case["amp"]
