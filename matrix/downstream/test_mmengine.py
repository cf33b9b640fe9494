"""mmengine's `ApexOptimWrapper`, through the alias. It calls `initialize` at the first batch, after a resume."""

# ruff: noqa: E402
from functools import partial

import pytest
from torch import nn

import shim
from matrix.downstream import toy

shim.install()  # mmengine looks for Apex as it is imported

from mmengine.model import BaseModel
from mmengine.optim import ApexOptimWrapper
from mmengine.runner import Runner


class Classifier(BaseModel):
    def __init__(self):
        super().__init__()
        self.network = toy.network()

    def forward(self, features, targets, mode):
        return {"loss": nn.functional.cross_entropy(self.network(features), targets)}


def train(folder, level, epochs):
    """On the GPU where there is one: the runner chooses."""
    model = Classifier()
    # The loss is computed in `forward`, so at O2 its gradient is the scale in float16, where 65536 overflows.
    wrapper = ApexOptimWrapper(level, max_loss_scale=1024.0, optimizer=toy.sgd(model), clip_grad={"max_norm": 0.2})
    Runner(
        model,
        str(folder),
        train_dataloader=toy.loader(),
        train_cfg={"by_epoch": True, "max_epochs": epochs},
        optim_wrapper=wrapper,
        resume=True,
        experiment_name=f"{level}-{epochs}",
        log_level="ERROR",
    ).train()
    return model


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_training_with_clipping_is_saved_and_resumed(tmp_path, monkeypatch, level):
    monkeypatch.setenv("SHIM_TRUST_CHECKPOINTS", "1")  # its checkpoints hold objects of its own classes
    expected = toy.float32_run(clip=partial(nn.utils.clip_grad_norm_, max_norm=0.2))
    train(tmp_path, level, epochs=1)
    model = train(tmp_path, level, epochs=2)
    toy.assert_follows(toy.flat(model.state_dict()), expected, level)
    assert model.network[0].dtypes == toy.DTYPES[level]
    assert shim.state_dict() == {"loss_scaler0": {"loss_scale": 1024, "unskipped": 8}}
