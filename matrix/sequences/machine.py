"""A state machine whose rules are API calls. Whatever shim shows on the way must be what the oracle shows."""

import contextlib
import itertools
import math
import warnings
from operator import methodcaller as call

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test

from matrix.cross.axes import AXES, SCALES, TOPOLOGIES
from matrix.harness.compare import compare
from matrix.harness.oracle import Oracle
from matrix.harness.program import OPTIMIZERS, ROWS, Poison, Setup, Toy
from matrix.harness.subject import Subject
from shim import kernels
from shim.core.loop import restore

#: Hypothesis draws an index, and a rule takes it modulo the number of things that there are at the time.
indexes = st.integers(0, 5)
rows = st.integers(0, ROWS - 1)
names = st.sampled_from(Toy.NAMES)
poisons = st.tuples(indexes, names, st.sampled_from((math.inf, -math.inf, math.nan)))
settled = precondition(lambda self: self.delayed is None)


class Training(RuleBasedStateMachine):
    def __init__(self, level: str, device: str) -> None:
        super().__init__()
        self.level, self.device = level, device
        self.cleanup = contextlib.ExitStack()
        self.delayed: int | None = None  #: the loss whose gradients are still scaled

    @initialize(
        # In a free order of calls, a gradient that leaks to an optimizer which wasn't named has no defined fate.
        topology=st.sampled_from([name for name, shape in TOPOLOGIES.items() if not shape.take_turns]),
        optimizer=st.sampled_from(list(OPTIMIZERS)),
        scale=st.sampled_from(list(SCALES)),
        backend=st.sampled_from(AXES["kernels"]),
        by_hand=st.booleans(),
        scaler_per_loss=st.booleans(),
        watch=st.booleans(),
    )
    def start(self, topology, optimizer, scale, backend, by_hand, scaler_per_loss, watch):
        self.watch = watch  # reading gradients after every call keeps shim off the paths that defer work
        shape = TOPOLOGIES[topology]
        self.losses, self.models = list(shape.losses), shape.models
        self.optimizers = list(range(len(shape.owners)))
        self.tied = sum(map(len, shape.owners)) > shape.models
        self.setup = Setup(
            self.level,
            optimizer,
            models=shape.models + 2,  # two spares, for add_param_group
            owners=shape.owners,
            scalers=len(shape.losses) if scaler_per_loss else 1,
            by_hand=by_hand,
            device=self.device,
            **SCALES[scale],
        )
        self.seeds = itertools.count(self.setup.models)  # of weights that no model has had
        self.oracle = Oracle(self.setup)
        self.cleanup.enter_context(kernels.use(backend))
        self.cleanup.callback(restore.reset)
        self.subject = Subject(self.setup)

    def teardown(self):
        self.cleanup.close()

    def play(self, *calls: call) -> None:
        if self.watch and self.delayed is None:
            calls = (*calls, call("gradients", self.optimizers))
        with torch.autocast("cpu", enabled=False):
            expected = [each(self.oracle) for each in calls]
        compare(calls, expected, [each(self.subject) for each in calls])

    def run_pass(self, index, row, delay=False, poison=None, fail=False):
        index = index % len(self.losses) if self.delayed is None else self.delayed
        loss, loss_id = self.losses[index], index % self.setup.scalers
        if poison:
            model, name, value = loss.models[poison[0] % len(loss.models)], *poison[1:]
            trained = self.subject.models[model].get_parameter(name).requires_grad
            poison = Poison(model, name, value) if trained else None
        self.delayed = index if delay and not self.oracle.idle(loss_id) else None
        self.play(call("backward", loss, row, loss_id, delay=delay, poison=poison, fail=fail))

    @rule(loss=indexes, row=rows, delay=st.booleans())
    def backward(self, loss, row, delay):
        self.run_pass(loss, row, delay)

    # Under a static scale, one poisoned step would leave nothing but NaN to compare.
    @precondition(lambda self: self.oracle.scales[0].dynamic)
    @rule(loss=indexes, row=rows, delay=st.booleans(), poison=poisons)
    def poisoned_backward(self, loss, row, delay, poison):
        self.run_pass(loss, row, delay, poison)

    @settled
    @rule(loss=indexes, row=rows)
    def backward_that_raises(self, loss, row):
        self.run_pass(loss, row, fail=True)

    @rule(loss=indexes, row=rows, zero=st.sampled_from(AXES["zeroing"]))
    def whole_iteration(self, loss, row, zero):
        """Keeps a run training, which single calls in a random order seldom do."""
        self.run_pass(loss, row)
        self.play(call("step", self.optimizers), call("state"))
        self.play(*(call("zero", optimizer=optimizer, how=zero) for optimizer in self.optimizers))

    @settled
    @rule(optimizer=indexes, how=st.sampled_from((*AXES["zeroing"], "zero_in_place")))
    def zero(self, optimizer, how):
        self.play(call("zero", optimizer=optimizer % len(self.optimizers), how=how))

    @settled
    @rule(optimizer=indexes, how=st.sampled_from(("torch_clip", "amp_clip")), max_norm=st.sampled_from((1.5, 100.0)))
    def clip(self, optimizer, how, max_norm):
        self.play(call("clip", optimizer=optimizer % len(self.optimizers), how=how, max_norm=max_norm))

    @settled
    @rule()
    def read_gradients(self):
        self.play(call("gradients", self.optimizers))

    @settled
    @rule(optimizer=indexes)
    def step(self, optimizer):
        """Optimizers that share a model step together. Stepping one twice has no defined effect on the other."""
        chosen = self.optimizers if self.tied else [optimizer % len(self.optimizers)]
        with warnings.catch_warnings():
            if self.oracle.zeroed_too_late(chosen):
                warnings.filterwarnings("ignore", "The gradients of .* were changed")
            self.play(call("step", chosen), call("state"))

    @precondition(lambda self: self.delayed is not None)
    @rule()
    def step_too_early(self):
        with pytest.raises(RuntimeError, match="delay_unscale"):
            self.subject.step(self.losses[self.delayed].optimizers)
        self.play()

    @precondition(lambda self: self.delayed is None and self.models < self.setup.models)
    @rule(loss=indexes)
    def add_param_group(self, loss):
        index = loss % len(self.losses)
        models, optimizers = self.losses[index]
        self.play(call("add_group", optimizer=optimizers[0], model=self.models))
        self.losses[index] = self.losses[index]._replace(models=(*models, self.models))
        self.models += 1

    @rule(optimizer=indexes, factor=st.sampled_from((0.5, 0.75)))
    def change_learning_rate(self, optimizer, factor):
        self.play(call("scale_lr", optimizer=optimizer % len(self.optimizers), factor=factor))

    @settled
    @rule(model=indexes, name=names, on=st.booleans())
    def freeze_or_unfreeze(self, model, name, on):
        self.play(call("train", model=model % self.models, name=name, on=on))

    @settled
    @rule(model=indexes, how=st.sampled_from(("edit_in_place", "edit_by_loading", "edit_data", "edit_masters")))
    def edit_weights(self, model, how):
        self.play(call("edit", model=model % self.models, seed=next(self.seeds), how=how))

    @settled
    @rule(load_first=st.booleans())
    def save_and_resume(self, load_first):
        # PyTorch rounds what is loaded into weights that are already half, before `initialize` can see it.
        self.play(call("resume", load_first=load_first and not self.setup.by_hand), call("state"))


def explore(level: str, device: str, examples: int, shrink: bool = True) -> None:
    """Run the same `examples` sequences every time."""
    options = settings(
        max_examples=examples,
        stateful_step_count=30,
        derandomize=True,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=(Phase.generate, Phase.shrink) if shrink else (Phase.generate,),
        suppress_health_check=(HealthCheck.too_slow,),
    )
    run_state_machine_as_test(lambda: Training(level, device), settings=options)
