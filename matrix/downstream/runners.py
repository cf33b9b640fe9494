"""The runners and callbacks with which the tests drive and observe Catalyst 22.4."""

import math
from pathlib import Path

import torch
from catalyst import dl
from torch import nn

import shim as amp
from matrix.downstream import toy


class Report(dl.Callback):
    """Leaves each rank's final state in a file."""

    def __init__(self, folder):
        super().__init__(dl.CallbackOrder.External)
        self.folder, self.batches = folder, []

    def on_batch_end(self, runner):
        self.batches.append({key: value for key, value in runner.batch_metrics.items() if "loss_scale" in key})

    def on_experiment_end(self, runner):
        models, optimizers = (
            list(held.values()) if isinstance(held, dict) else [held] for held in (runner.model, runner.optimizer)
        )
        report = {
            "weights": toy.flat(*(model.state_dict() for model in models)),
            "masters": toy.flat(*(dict(enumerate(amp.master_params(each))) for each in optimizers)),
            "dtypes": {layer.dtypes for model in models for layer in model.modules() if hasattr(layer, "dtypes")},
            "skipped": [amp.status(each).steps_skipped for each in optimizers],
            "scalers": amp.state_dict(),
            "batches": self.batches,
            "epoch": runner.epoch_metrics,
        }
        torch.save(report, self.folder / f"rank{runner.engine.process_index}.pt")


class Poison(dl.Callback):
    """Makes one loss infinite in one batch, on the last rank only."""

    def __init__(self, key, epoch, batch):
        super().__init__(dl.CallbackOrder.Backward - 1)
        self.key, self.when = key, (epoch, batch)

    def on_batch_end(self, runner):
        batch = runner.loader_batch_step // runner.engine.num_processes
        if (runner.epoch_step, batch) == self.when and runner.engine.is_last_process and runner.is_train_loader:
            runner.batch_metrics[self.key] = runner.batch_metrics[self.key] * math.inf


class Halves(dl.SupervisedRunner):
    """Runs a network that is held as a dict of two."""

    def handle_batch(self, batch):
        self.batch["logits"] = self.model["head"](self.model["body"](batch["features"]))


class TwoLosses(dl.SupervisedRunner):
    """Runs two networks side by side, and leaves the passes to the callbacks."""

    def handle_batch(self, batch):
        for key, model in self.model.items():
            self.batch_metrics[key] = nn.functional.cross_entropy(model(batch["features"]), batch["targets"])


class OwnPasses(dl.Callback):
    """Takes a pass and a step for each of TwoLosses' networks in turn."""

    def __init__(self, name_the_optimizer):
        super().__init__(dl.CallbackOrder.Backward)
        self.name_the_optimizer = name_the_optimizer

    def on_batch_end(self, runner):
        for loss_id, (key, optimizer) in enumerate(runner.optimizer.items()):
            runner.engine.backward(runner.batch_metrics[key], optimizer if self.name_the_optimizer else None, loss_id)
            optimizer.step()
            optimizer.zero_grad()


class OwnLoop(dl.SupervisedRunner):
    """accelerate's idiom for accumulating and clipping."""

    def __init__(self, method, limit):
        super().__init__()
        self.method, self.limit = method, limit

    def get_callbacks(self):
        return self._callbacks

    def handle_batch(self, batch):
        with self.engine.accumulate(self.model):
            steps = self.engine.gradient_accumulation_steps
            self.engine.backward(steps * nn.functional.cross_entropy(self.model(batch["features"]), batch["targets"]))
            if self.engine.sync_gradients:
                getattr(self.engine, self.method)(self.model.parameters(), self.limit)
            self.optimizer.step()
            self.optimizer.zero_grad()


class LeftOverThreads(dl.SupervisedRunner):
    def on_experiment_end(self, runner):
        def gloo_threads():
            return [path for path in Path("/proc/self/task").glob("*/comm") if "gloo_run" in path.read_text()]

        assert gloo_threads()
        super().on_experiment_end(runner)
        assert not gloo_threads()
        assert type(self.model) is nn.Sequential


class Counting(dl.OptimizerCallback):
    def on_batch_end(self, runner):
        super().on_batch_end(runner)
        self.last = runner.batch_step
