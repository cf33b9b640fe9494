"""Catalyst 20.12's ``fp16={"apex": True}``, through the alias."""

from functools import partial

import pytest
from torch import nn

import shim
from matrix.downstream import toy

shim.install()

from catalyst import dl  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Bitwise inversion:DeprecationWarning:catalyst")  # from Python 3.12 on


def train(device, level, callbacks=None):
    model = toy.network()
    dl.SupervisedRunner(device=device).train(
        model=model,
        optimizer=toy.sgd(model),
        criterion=nn.CrossEntropyLoss(),
        loaders={"train": toy.loader(), "valid": toy.loader()},
        callbacks=callbacks,
        num_epochs=2,
        fp16={"apex": True, "opt_level": level},
    )
    return model


@pytest.mark.parametrize("level", toy.LEVELS)
def test_training_follows_float32(device, level):
    expected = toy.float32_run()
    model = train(device, level)
    toy.assert_follows(toy.flat(model.state_dict()), expected, level)
    assert model[0].dtypes == toy.DTYPES[level]


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_accumulation_with_delayed_unscaling_and_clipping_follows_float32(device, level):
    expected = toy.float32_run(accumulation_steps=2, clip=partial(nn.utils.clip_grad_norm_, max_norm=0.05))
    callback = dl.OptimizerCallback(
        accumulation_steps=2, grad_clip_params={"func": "clip_grad_norm_", "max_norm": 0.05}
    )
    model = train(device, level, [callback])
    toy.assert_follows(toy.flat(model.state_dict()), expected, level)
    assert shim.state_dict() == {"loss_scaler0": {"loss_scale": 65536, "unskipped": 4}}
