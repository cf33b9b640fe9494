"""ignite's ``amp_mode="apex"``, through the alias."""

# ruff: noqa: E402
import pytest
import torch
from torch import nn

import shim
from matrix.downstream import toy

shim.install()

from apex import amp
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import Checkpoint


def start(device, level):
    model = toy.network().to(device)
    model, optimizer = amp.initialize(model, toy.sgd(model), opt_level=level, verbosity=0)
    trainer = create_supervised_trainer(
        model, optimizer, nn.CrossEntropyLoss(), device, amp_mode="apex", gradient_accumulation_steps=2
    )
    return model, trainer, {"model": model, "optimizer": optimizer, "trainer": trainer, "amp": amp}


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_training_with_accumulation_is_saved_and_resumed(tmp_path, device, level):
    expected = toy.float32_run(accumulation_steps=2, loss_factor=0.5)
    _, trainer, parts = start(device, level)
    checkpoint = Checkpoint(parts, tmp_path)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, checkpoint)
    trainer.run(toy.loader(), max_epochs=1)

    model, trainer, parts = start(device, level)
    Checkpoint.load_objects(parts, torch.load(checkpoint.last_checkpoint))
    trainer.state.max_epochs = 2
    trainer.run(toy.loader())
    toy.assert_follows(toy.flat(model.state_dict()), expected, level)
    assert model[0].dtypes == toy.DTYPES[level]
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 65536, "unskipped": 8}}
