"""Whole models and optimizers that any released version pickled still open, and train on as they did then."""

import io
import pickle

import pytest
import torch

import shim as amp
from tests.checkpoints import write
from tests.checkpoints.write_pickles import FOLDER
from tests.faults.runs import TOLERANCE, assert_near, assert_same

FILES = sorted(FOLDER.glob("*.pt"))


def test_this_version_has_left_its_pickles():
    assert f"{amp.__version__}.pt" in [file.name for file in FILES], "run python -m tests.checkpoints.write_pickles"


@pytest.fixture(scope="module", params=FILES, ids=lambda file: file.stem)
def recording(request):
    return torch.load(request.param, weights_only=False)


@pytest.mark.parametrize("name", write.OPTIMIZERS)
@pytest.mark.parametrize("level", write.LEVELS)
def test_a_model_with_its_optimizer_trains_on_to_the_recorded_values(recording, level, name, device):
    case = recording["cases"][f"{level}-{name}"]
    model, optimizer = torch.load(io.BytesIO(case["together"]), map_location=device, weights_only=False)
    write.initialize(model, optimizer, level)
    amp.load_state_dict(case["amp"])
    assert_same({key: value.to("cpu") for key, value in model.state_dict().items()}, case["saved"])

    write.train(model, optimizer, [(x.to(device), y.to(device)) for x, y in recording["batches"][3:]])
    actual, expected = (
        {key: value.to("cpu") - case["saved"][key] for key, value in end.items()}
        for end in (model.state_dict(), case["model"])
    )
    assert_near(actual, expected, TOLERANCE[level])


@pytest.mark.parametrize("level", write.LEVELS)
def test_a_model_alone_runs_as_it_did(recording, level):
    case = recording["cases"][f"{level}-SGD"]
    model = amp.initialize(pickle.loads(case["model alone"]), opt_level=level, verbosity=0)
    output = model.eval()(recording["batches"][0][0])
    assert output.dtype == case["output"].dtype
    assert_near({"output": output.detach().float()}, {"output": case["output"].float()}, TOLERANCE[level])


@pytest.mark.parametrize("level", write.LEVELS)
def test_an_optimizer_alone_keeps_its_float32_weights_and_state(recording, level):
    case = recording["cases"][f"{level}-SGD"]
    optimizer = pickle.loads(case["optimizer alone"])
    first = optimizer.param_groups[0]["params"][0]
    assert torch.equal(first, case["saved"]["0.weight"])
    assert optimizer.state[first]["momentum_buffer"].dtype == torch.float32
