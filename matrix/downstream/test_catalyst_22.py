"""Catalyst 22.4 through shim's engines."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from catalyst import dl
from torch import nn

import shim as amp
from matrix.downstream import toy
from matrix.downstream.runners import Counting, Halves, LeftOverThreads, OwnLoop, OwnPasses, Poison, Report, TwoLosses
from shim.catalyst import AmpEngine, DistributedAmpEngine
from shim.parallel.LARC import LARC

pytestmark = pytest.mark.usefixtures("fresh_accelerate", "quick_ranks")

CLIP = {"grad_clip_fn": nn.utils.clip_grad_norm_, "grad_clip_params": {"max_norm": 0.05}}
clip_norm = partial(nn.utils.clip_grad_norm_, max_norm=0.05)


# Catalyst asks these of every runner that does its own passes.
own_passes = pytest.mark.filterwarnings("ignore:No ``I(Backward|Optimizer)Callback")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu), "two gloo ranks"])
def train(request, tmp_path):
    """Trains on a global batch of 16, and returns the report, on which all ranks must agree."""
    ranks = 2 if request.param == "two gloo ranks" else 1

    def run(level, model, optimizer, callbacks=(), runner=None, shuffle=False, epochs=2, extras=None, **options):
        options.update(verbosity=0, cpu=request.param != "cuda")
        if ranks == 1:
            engine = AmpEngine(level, **options)
        else:
            engine = DistributedAmpEngine(level, world_size=ranks, port=toy.free_port(), **options)
        (runner or dl.SupervisedRunner()).train(
            engine=engine,
            model=model,
            optimizer=optimizer,
            criterion=None if isinstance(runner, TwoLosses | OwnLoop) else nn.CrossEntropyLoss(),
            callbacks=[*callbacks, Report(tmp_path)],
            num_epochs=epochs,
            **{"loaders": {"train": toy.loader(16 // ranks, shuffle)}, **(extras or {})},
        )
        first, *others = (torch.load(tmp_path / f"rank{rank}.pt", weights_only=False) for rank in range(ranks))
        for other in others:
            assert torch.equal(other["masters"], first["masters"])
            assert torch.equal(other["weights"], first["weights"])
            assert (other["scalers"], other["skipped"]) == (first["scalers"], first["skipped"])
        return first

    run.ranks = ranks
    return run


def single():
    model = toy.network()
    return model, toy.sgd(model)


def fit(engine, callbacks, epochs, runner=None):
    runner, (model, optimizer) = runner or dl.SupervisedRunner(), single()
    runner.train(
        engine=engine,
        model=model,
        optimizer=optimizer,
        criterion=nn.CrossEntropyLoss(),
        loaders={"train": toy.loader()},
        callbacks=callbacks,
        num_epochs=epochs,
    )
    return runner


def halves(batch_norm=False, optimizer=toy.sgd):
    network = toy.network(batch_norm)
    models = {"body": network[:3], "head": network[3:]}
    return models, {key: optimizer(model) for key, model in models.items()}


def steps_of_halves(**options):
    return [dl.BackwardCallback("loss"), *(dl.OptimizerCallback("loss", key, **options) for key in ("body", "head"))]


def pair():
    models = {"a": toy.network(), "b": toy.network()}
    return models, {key: toy.sgd(model) for key, model in models.items()}


@pytest.mark.parametrize("level", toy.LEVELS)
def test_a_single_model_follows_float32(train, level):
    expected = toy.float32_run()
    extras = {"loaders": {"train": toy.loader(16 // train.ranks), "valid": toy.loader(16 // train.ranks)}}
    report = train(level, *single(), [dl.AccuracyCallback("logits", "targets")], extras=extras)
    toy.assert_follows(report["weights"], expected, level)
    assert report["dtypes"] == {toy.DTYPES[level]}
    assert report["epoch"]["train"]["loss_scale"] == (65536 if level in ("O1", "O2") else 1)
    assert report["epoch"]["valid"]["accuracy01"] > 0.6


@pytest.mark.parametrize("level", toy.LEVELS)
def test_dicts_of_models_and_optimizers_follow_float32(train, level):
    expected = toy.float32_run()
    report = train(level, *halves(), steps_of_halves(), Halves())
    toy.assert_follows(report["weights"], expected, level)
    assert report["dtypes"] == {toy.DTYPES[level]}


def test_one_optimizer_may_span_a_dict_of_models(train):
    expected = toy.float32_run()
    models, _ = halves()
    report = train("O2", models, toy.sgd(nn.ModuleDict(models)), runner=Halves())
    toy.assert_follows(report["masters"], expected, "O2")


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_accumulation_with_clipping_at_the_step_follows_float32(train, level):
    expected = toy.float32_run(accumulation_steps=2, clip=clip_norm)
    report = train(level, *single(), [dl.OptimizerCallback("loss", accumulation_steps=2, **CLIP)])
    toy.assert_follows(report["masters"], expected, level)


def test_clipping_after_the_pass_reaches_the_masters(train):
    expected = toy.float32_run(clip=clip_norm)
    callback = dl.BackwardCallback("loss", **CLIP)
    report = train("O2", *single(), [dl.ControlFlowCallbackWrapper(callback, loaders="train")])
    toy.assert_follows(report["masters"], expected, "O2")
    assert not hasattr(callback, "model")


@own_passes
@pytest.mark.parametrize(("method", "limit"), [("clip_grad_norm_", 0.05), ("clip_grad_value_", 0.01)])
def test_the_engines_accumulation_and_clipping_reach_the_masters(train, method, limit):
    expected = toy.float32_run(accumulation_steps=2, clip=lambda weights: getattr(nn.utils, method)(weights, limit))
    report = train("O2", *single(), runner=OwnLoop(method, limit), gradient_accumulation_steps=2)
    toy.assert_follows(report["masters"], expected, "O2")


def test_each_backward_callback_has_its_own_scaler_and_it_is_logged(train):
    callbacks = [
        kind(key, *more) for key in "ab" for kind, more in ((dl.BackwardCallback, ()), (dl.OptimizerCallback, key))
    ]
    report = train("O2", *pair(), [*callbacks, Poison("b", 1, 2)], TwoLosses(), epochs=1, num_losses=2)
    assert [batch["loss_scale/0"] for batch in report["batches"]] == [65536] * 4
    assert [batch["loss_scale/1"] for batch in report["batches"]] == [65536, 32768, 32768, 32768]
    assert report["weights"].isfinite().all()


@own_passes
def test_a_pass_for_one_optimizer_skips_only_that_one(train):
    expected = toy.float32_run()
    report = train("O2", *pair(), [Poison("b", 1, 2), OwnPasses(True)], TwoLosses(), num_losses=2)
    assert report["skipped"] == [0, 1]
    assert [scaler["loss_scale"] for scaler in report["scalers"].values()] == [65536, 32768]
    toy.assert_follows(report["masters"].chunk(2)[0], expected, "O2")


@pytest.mark.parametrize(("level", "held_as"), [("O1", "single"), ("O2", "single"), ("O2", "dicts")])
def test_resume_is_exact(train, tmp_path, level, held_as):
    def run(epochs, **checkpoint_options):
        def adam(model):
            return torch.optim.Adam(model.parameters(), 0.01)

        checkpoint = dl.CheckpointCallback(str(tmp_path / str(epochs)), mode="runner", **checkpoint_options)
        callbacks = [Poison("loss", 1, 2), checkpoint]
        if held_as == "dicts":
            return train(level, *halves(True, adam), callbacks + steps_of_halves(), Halves(), True, epochs)
        model = toy.network(batch_norm=True)
        optimizer = adam(model)
        extras = {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)}
        return train(level, model, optimizer, [dl.SchedulerCallback(), *callbacks], None, True, epochs, extras)

    unbroken = run(3)
    run(1)
    resumed = run(3, resume_runner=str(tmp_path / "1" / "runner.last.pth"))
    assert len(resumed["batches"]) == 8
    assert resumed["scalers"] == unbroken["scalers"] == {"loss_scaler0": {"loss_scale": 32768, "unskipped": 10}}
    assert torch.equal(resumed["masters"], unbroken["masters"])
    assert torch.equal(resumed["weights"], unbroken["weights"])


@own_passes
def test_a_skip_that_is_due_survives_a_checkpoint(train, tmp_path):
    def run(epochs, resume=None):
        checkpoint = dl.CheckpointCallback(str(tmp_path / str(epochs)), mode="runner", resume_runner=resume)
        callbacks = [Poison("b", 1, 4), OwnPasses(False), checkpoint]  # marks "a" too, which has had its step
        return train("O2", *pair(), callbacks, TwoLosses(), epochs=epochs, num_losses=2)

    unbroken = run(2)
    assert (run(1)["skipped"], unbroken["skipped"]) == ([0, 1], [1, 1])
    assert torch.equal(run(2, str(tmp_path / "1" / "runner.last.pth"))["masters"], unbroken["masters"])


@pytest.mark.parametrize(("saved_at", "resumed_at", "scale"), [("O2", "O3", 1), ("O0", "O2", 65536)])
def test_another_levels_checkpoint_leaves_the_scale_alone(saved_at, resumed_at, scale, tmp_path):
    for level, epochs, resume in (saved_at, 1, None), (resumed_at, 2, str(tmp_path / "runner.last.pth")):
        checkpoint = dl.CheckpointCallback(str(tmp_path), mode="runner", resume_runner=resume)
        runner = fit(AmpEngine(level, cpu=True), [checkpoint], epochs)
    assert runner.loader_metrics["loss_scale"] == scale


def test_checkpoints_pass_between_this_engine_and_float32(tmp_path):
    def run(engine, epochs, resume=None):
        checkpoint = dl.CheckpointCallback(str(tmp_path), mode="runner", resume_runner=resume)
        return toy.flat(fit(engine, [checkpoint], epochs).model.state_dict())

    class Float32Engine(dl.CPUEngine):
        def mean_reduce_ddp_metrics(self, metrics):  # Catalyst's own fails with accelerate 1.x
            return metrics

    expected, last = toy.float32_run(epochs=3), str(tmp_path / "runner.last.pth")
    run(AmpEngine("O2", cpu=True), 1)
    run(Float32Engine(), 2, last)
    toy.assert_follows(run(AmpEngine("O2", cpu=True), 3, last), expected, "O2")


def test_one_engine_trains_again_evaluates_and_predicts(device):
    engine, runner, model = AmpEngine("O2", cpu=device == "cpu"), dl.SupervisedRunner(), toy.network()
    losses = []
    for _ in range(2):
        loaders = {"train": toy.loader()}
        runner.train(
            engine=engine, model=model, optimizer=toy.sgd(model), criterion=nn.CrossEntropyLoss(), loaders=loaders
        )
        losses.append(runner.loader_metrics["loss"])
    assert losses[1] < losses[0]
    accuracy = runner.evaluate_loader(toy.loader(), [dl.AccuracyCallback("logits", "targets")])["accuracy01"]

    fresh = toy.network()
    fresh.load_state_dict(model.state_dict())
    logits = torch.cat(
        [batch["logits"] for batch in runner.predict_loader(loader=toy.loader(), model=fresh, engine=engine)]
    )
    assert fresh[0].dtypes == toy.DTYPES["O2"]
    assert (logits.argmax(1).cpu() == toy.loader().dataset.tensors[1]).float().mean().item() == pytest.approx(accuracy)


def test_a_disabled_engine_trains_in_float32():
    expected = toy.float32_run(clip=clip_norm)
    runner = fit(AmpEngine("O2", enabled=False, cpu=True), [dl.BackwardCallback("loss", **CLIP)], 2)
    toy.assert_follows(toy.flat(runner.model.state_dict()), expected, "O0")
    assert not runner.optimizer.step_was_skipped


@pytest.mark.parametrize("engine", [AmpEngine, DistributedAmpEngine])
@pytest.mark.parametrize(
    ("options", "message"),
    [({"opt_level": "02"}, "write 'O2'"), ({"mixed_precision": "fp16"}, "choose with opt_level")],
)
def test_bad_options_fail_at_construction(engine, options, message):
    with pytest.raises(ValueError, match=message):
        engine(**options)


@pytest.mark.parametrize("engine", [AmpEngine, DistributedAmpEngine])
def test_a_misspelt_option_fails_at_construction(engine):
    with pytest.raises(TypeError, match="loss_scael"):
        engine("O2", loss_scael=128)


def test_too_few_scalers_are_refused():
    with pytest.raises(ValueError, match="3 losses: loss, b, c"):
        fit(AmpEngine("O2", num_losses=2, cpu=True), [dl.BackwardCallback(key) for key in ("loss", "b", "c")], 1)


def test_an_optimizer_outside_a_run_is_refused():
    with pytest.raises(RuntimeError, match=r"runner\.train\(optimizer=\.\.\.\)"):
        AmpEngine("O2", cpu=True).prepare(single()[1])


@pytest.mark.skipif(sys.platform != "linux", reason="reads thread names from /proc")
def test_no_gloo_thread_outlives_a_run_to_abort_the_ranks_exit(tmp_path):
    engine = DistributedAmpEngine("O2", cpu=True, world_size=2, port=toy.free_port())
    fit(engine, [dl.CheckpointCallback(str(tmp_path))], 1, LeftOverThreads())


def test_the_example_trains_on_two_spawned_ranks():
    root = Path(__file__).parents[2]
    options = ["--cpu", "--ranks=2", "--epochs=2", f"--port={toy.free_port()}"]
    result = subprocess.run(
        [sys.executable, root / "examples" / "catalyst_gan.py", *options],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0, result.stderr
    assert "loss_scale/1: " in result.stdout
    assert "nan" not in result.stdout


def test_a_subclass_of_the_optimizer_callback_clips_too(train):
    expected = toy.float32_run(clip=clip_norm)
    toy.assert_follows(train("O2", *single(), [Counting("loss", **CLIP)])["masters"], expected, "O2")


def test_an_optimizer_keeps_to_its_own_scalers_after_a_run_at_another_level():
    def cpu(level):
        return AmpEngine(level, verbosity=0, cpu=True)

    first = fit(cpu("O2"), [Poison("loss", 1, 2)], 1)
    second = fit(cpu("O0"), [], 1)
    model, optimizer = first.model, first.optimizer.optimizer
    first.train(
        engine=cpu("O2"), model=model, optimizer=optimizer, criterion=first.criterion, loaders={"train": toy.loader()}
    )
    state = first.optimizer.state_dict()
    assert first.epoch_metrics["train"]["loss_scale"] == state["amp"]["scalers"]["loss_scaler0"]["loss_scale"] == 32768
    state["amp"]["scalers"]["loss_scaler0"]["loss_scale"] = 8.0
    first.optimizer.load_state_dict(state)
    assert (amp.status(optimizer).loss_scale, amp.status(second.optimizer.optimizer).loss_scale) == (8, 1)
    assert amp.state_dict()["loss_scaler0"]["loss_scale"] == 8  # the scalers of the latest pass


def test_larc_follows_float32():
    reference, optimizer = single()
    optimizer, criterion = LARC(optimizer), torch.nn.CrossEntropyLoss()
    for features, targets in toy.loader():
        optimizer.zero_grad()
        criterion(reference(features), targets).backward()
        optimizer.step()

    model, optimizer = single()
    dl.SupervisedRunner().train(
        engine=AmpEngine("O2", verbosity=0, cpu=True),
        model=model,
        optimizer=LARC(optimizer),
        criterion=criterion,
        loaders={"train": toy.loader()},
    )
    toy.assert_follows(toy.flat(model.state_dict()), toy.flat(reference.state_dict()), "O2")


def test_a_wrapper_that_catalyst_would_not_prepare_is_refused():
    model, optimizer = single()
    with pytest.raises(TypeError, match="SimpleNamespace is none"):
        dl.SupervisedRunner().train(
            engine=AmpEngine("O2", cpu=True),
            model=model,
            optimizer={"only": SimpleNamespace(param_groups=optimizer.param_groups, step=optimizer.step)},
            loaders={"train": toy.loader()},
        )
    assert model[0].weight.dtype == torch.float32
