"""pytorch-lightning 1.9, the last with an Apex plugin, through the alias. The plugin itself refuses to resume."""

# ruff: noqa: E402
from functools import partial

import pytest
import torch
from torch import nn

import shim
from matrix.downstream import toy

shim.install()

from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.plugins import ApexMixedPrecisionPlugin


class Classifier(LightningModule):
    def __init__(self):
        super().__init__()
        self.network = toy.network()

    def forward(self, features):
        return self.network(features)

    def training_step(self, batch, _):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return toy.sgd(self)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_training_with_accumulation_and_clipping_is_saved(tmp_path, device, level):
    clip = partial(nn.utils.clip_grad_norm_, max_norm=0.2)
    expected = toy.float32_run(accumulation_steps=2, loss_factor=0.5, clip=clip)
    model = Classifier()
    with pytest.deprecated_call():
        plugin = ApexMixedPrecisionPlugin(level)
    trainer = Trainer(
        accelerator=device,
        devices=1,
        plugins=[plugin],
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.2,
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, toy.loader())
    assert model.network[0].dtypes == toy.DTYPES[level]

    path = trainer.checkpoint_callback.best_model_path
    toy.assert_follows(toy.flat(Classifier.load_from_checkpoint(path).state_dict()), expected, level)
    assert torch.load(path)["ApexMixedPrecisionPlugin"] == {"loss_scaler0": {"loss_scale": 65536, "unskipped": 8}}
