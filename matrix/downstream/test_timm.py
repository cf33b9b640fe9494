"""timm 0.3, the release that the vision transformers of 2021 pin, through the alias and the legacy rules."""

# ruff: noqa: E402
from argparse import Namespace

import pytest
import torch
from torch.nn.functional import cross_entropy

import shim
from matrix.downstream import toy

shim.install()  # timm imports torch._six, and looks for Apex as it is imported

from apex import amp
from timm.models import resume_checkpoint
from timm.utils import ApexScaler, CheckpointSaver, ModelEma, accuracy


def start(device, level):
    model = toy.network().to(device)
    return *amp.initialize(model, toy.sgd(model), opt_level=level, verbosity=0), ApexScaler()


def epoch(device, model, optimizer, scaler, ema):
    for features, targets in toy.loader():
        optimizer.zero_grad()
        scaler(cross_entropy(model(features.to(device)), targets.to(device)), optimizer, clip_grad=0.2)
        ema.update(model)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_training_with_an_average_is_saved_and_resumed(tmp_path, device, level):
    expected = toy.float32_run(clip=lambda parameters: torch.nn.utils.clip_grad_norm_(parameters, 0.2))
    model, optimizer, scaler = start(device, level)
    ema = ModelEma(model, decay=0.5)
    epoch(device, model, optimizer, scaler, ema)
    average = toy.flat(ema.ema.state_dict())
    CheckpointSaver(model, optimizer, Namespace(model="toy"), ema, scaler, checkpoint_dir=tmp_path).save_checkpoint(0)

    model, optimizer, scaler = start(device, level)
    assert resume_checkpoint(model, tmp_path / "last.pth.tar", optimizer, scaler) == 1
    ema = ModelEma(model, decay=0.5, resume=tmp_path / "last.pth.tar")
    assert torch.equal(toy.flat(ema.ema.state_dict()), average)
    epoch(device, model, optimizer, scaler, ema)
    toy.assert_follows(toy.flat(model.state_dict()), expected, level)
    assert model[0].dtypes == toy.DTYPES[level]
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 65536, "unskipped": 8}}


def test_top_k_accuracy(device):
    scores = torch.tensor([[3.0, 2, 1]] * 4, device=device)
    assert accuracy(scores, torch.tensor([0, 1, 1, 2], device=device), topk=(1, 2)) == [25, 75]
