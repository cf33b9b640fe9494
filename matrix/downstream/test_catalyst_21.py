"""Catalyst 21.12's own Apex engines, through the alias."""

import pytest
import torch
from torch import nn

import shim
from matrix.downstream import toy

shim.install()  # Catalyst looks for Apex as it is imported

from catalyst import dl  # noqa: E402


class Report(dl.Callback):
    def __init__(self, folder):
        super().__init__(dl.CallbackOrder.External)
        self.folder = folder

    def on_epoch_end(self, runner):
        dtypes = {layer.dtypes for layer in runner.model.modules() if isinstance(layer, toy.Probe)}
        report = (toy.flat(runner.model.state_dict()), dtypes, type(runner.model).__module__)
        torch.save(report, self.folder / f"rank{max(runner.engine.rank, 0)}.pt")


def train(engine, callbacks=(), batch_size=16, epochs=2, **options):
    model = toy.network()
    dl.SupervisedRunner().train(
        engine=engine,
        model=model,
        optimizer=toy.sgd(model),
        criterion=nn.CrossEntropyLoss(),
        loaders={"train": toy.loader(batch_size)},
        callbacks=list(callbacks),
        num_epochs=epochs,
        **options,
    )
    return model


@pytest.mark.parametrize("level", toy.LEVELS)
def test_apex_engine_follows_float32(device, level):
    expected = toy.float32_run()
    model = train(dl.APEXEngine(device, apex_kwargs={"opt_level": level}))
    toy.assert_follows(toy.flat(model.state_dict()), expected, level)
    assert model[0].dtypes == toy.DTYPES[level]


def test_apex_engine_resumes_exactly(device, tmp_path):
    def run(epochs, **options):
        checkpoint = dl.CheckpointCallback(str(tmp_path / str(epochs)), **options)
        model = train(dl.APEXEngine(device, apex_kwargs={"opt_level": "O2"}), [checkpoint], epochs=epochs)
        return toy.flat(model.state_dict()), shim.state_dict()

    weights, scalers = run(3)
    run(1)
    resumed_weights, resumed_scalers = run(2, resume=str(tmp_path / "1" / "last_full.pth"))
    assert resumed_scalers == scalers == {"loss_scaler0": {"loss_scale": 65536, "unskipped": 12}}
    assert torch.equal(resumed_weights, weights)


@pytest.mark.skipif(torch.cuda.is_available(), reason="this engine gives each rank a GPU of its own where it sees one")
@pytest.mark.usefixtures("quick_ranks")
def test_distributed_apex_engine_follows_float32_on_two_gloo_ranks(tmp_path):
    expected = toy.float32_run(epochs=8, batch_size=64)  # all the data, since Catalyst shuffles it among the ranks
    engine = dl.DistributedDataParallelAPEXEngine(
        port=toy.free_port(),
        num_node_workers=2,
        process_group_kwargs={"backend": "gloo"},
        apex_kwargs={"opt_level": "O2"},
    )
    train(engine, [Report(tmp_path)], batch_size=32, epochs=8)
    (weights, dtypes, wrapper), (other_weights, *_) = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert torch.equal(weights, other_weights)
    toy.assert_follows(weights, expected, "O2")
    assert dtypes == {toy.DTYPES["O2"]}
    assert wrapper.startswith("shim.parallel")
