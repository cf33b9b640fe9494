"""DeepSpeed's "amp" mode on two ranks, which averages the gradients after `scale_loss` has ended."""

import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

import shim
from matrix.distributed.launch import Ranks
from matrix.distributed.oracle import expected
from matrix.distributed.scenario import FIRST_SCALE, OPTIONS, Net, Scenario, batch, loss_of, snapshot

STEPS = 4


@pytest.fixture(scope="module")
def ranks():
    with Ranks(2) as started:
        yield started


def engine_for(level, passes=1, pipeline=False):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()))
    warnings.filterwarnings("ignore", module="deepspeed|torch")
    shim.install()
    import deepspeed

    # An optional C++ extension, which would take minutes to build.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    model = Net(seed=dist.get_rank())
    if pipeline:
        deepspeed.init_distributed("gloo")
        model = deepspeed.PipelineModule([model.trunk, model.head], num_stages=2, loss_fn=loss_of)
    config = {
        "train_micro_batch_size_per_gpu": 5,
        "gradient_accumulation_steps": passes,
        "amp": {"enabled": True, "opt_level": level, "max_loss_scale": FIRST_SCALE, "verbosity": 0},
    }
    optimizer = torch.optim.SGD(model.parameters(), **OPTIONS["SGD"])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(scenario):
    engine = engine_for(scenario.level, scenario.passes)
    for step in range(STEPS):
        for micro in range(scenario.passes):
            x, target = batch(step, micro, dist.get_rank())
            spoiled = scenario.overflows(step) and (micro, dist.get_rank()) == (0, 1)
            engine.backward(loss_of(engine(x), target) * (1e6 if spoiled else 1))
            engine.step()
    return snapshot(engine.module.parameters()), shim.status(engine.optimizer).loss_scale


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize(("level", "overflow", "tolerance"), [("O1", "loss", 1e-2), ("O4", None, 6e-2)])
def test_ranks_skip_together_and_train_as_float32_does(ranks, level, overflow, tolerance, passes):
    scenario = Scenario(level, "deepspeed", passes=passes, overflow=overflow)
    first, second = ranks.run(train, scenario)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    wanted = expected(scenario, 2, STEPS)[-1]
    start, end, found = map(torch.nn.utils.parameters_to_vector, (Net(0).parameters(), wanted["masters"], first[0]))
    assert (found - end).norm() < tolerance * (end - start).norm()
    assert first[1] == (wanted["scale"] if level == "O1" else 1)


def refusal(level, pipeline):
    with pytest.raises(RuntimeError) as caught:
        engine_for(level, pipeline=pipeline)
    return str(caught.value)


@pytest.mark.parametrize(("level", "pipeline", "cause"), [("O2", False, "drift apart"), ("O1", True, "stay scaled")])
def test_what_would_train_wrongly_is_refused(ranks, level, pipeline, cause):
    for message in ranks.run(refusal, level, pipeline):
        assert cause in message and '"fp16"' in message
