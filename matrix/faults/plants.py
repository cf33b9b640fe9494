"""Ways to break shim, each listed under the family that must catch it."""

import torch

import shim
from shim import arguments, kernels
from shim.core import session, tensor_lists
from shim.core.grads.master_grads import MasterGrads
from shim.core.grads.stash import GradStash
from shim.core.loop import backward as passes
from shim.core.loop import step as stepping
from shim.core.loop import takeover
from shim.core.scaling.scaler import LossScaler
from shim.core.scaling.skips import SkipState
from shim.core.weights import masters
from shim.core.weights.sync import MasterSync

PLANTS = {"cross": [], "sequences": []}


def caught_by(family):
    return lambda plant: PLANTS[family].append(plant) or plant


def wrap(monkeypatch, owner, name):
    """Replace `owner.name` with the decorated function, which gets the real one as its first argument."""
    real = getattr(owner, name)
    return lambda fake: monkeypatch.setattr(owner, name, lambda *args, **kwargs: fake(real, *args, **kwargs))


def do_nothing(*args, **kwargs):
    pass


@caught_by("cross")
def skip_reported_but_step_taken(monkeypatch):
    monkeypatch.setattr(SkipState, "skip_pending", lambda self: False)


@caught_by("cross")
def overflow_skips_only_the_first_optimizer(monkeypatch):
    @wrap(monkeypatch, LossScaler, "update")
    def _(update, self, loss, ledgers):
        update(self, loss, ledgers[:1])


@caught_by("cross")
def overflow_skips_every_optimizer(monkeypatch):
    @wrap(monkeypatch, passes, "_conclude")
    def _(conclude, scaler, loss, records, **options):
        conclude(scaler, loss, list(session.current.records), **options)


@caught_by("cross")
def every_loss_uses_the_first_scaler(monkeypatch):
    @wrap(monkeypatch, arguments, "scaler")
    def _(scaler, records, loss_id):
        return scaler(records, 0)


@caught_by("cross")
def scale_never_changes(monkeypatch):
    @wrap(monkeypatch, LossScaler, "update")
    def _(update, self, *args):
        before = self.scale.clone()
        update(self, *args)
        self.scale.copy_(before)


@caught_by("cross")
def only_inf_counts_as_overflow(monkeypatch):
    @wrap(monkeypatch, kernels, "unscale")
    def _(unscale, grads, earlier, outs, scale, flag, **options):
        flag = flag if any(grad.isinf().any() for grad in grads) else flag.clone()
        return unscale(grads, earlier, outs, scale, flag, **options)


@caught_by("cross")
def accumulation_lost_without_masters(monkeypatch):
    @wrap(monkeypatch, GradStash, "close")
    def _(close, self, *args):
        self.earlier = [None] * len(self.earlier)
        return close(self, *args)


@caught_by("cross")
def accumulation_lost_on_masters(monkeypatch):
    @wrap(monkeypatch, MasterGrads, "accumulate")
    def _(accumulate, self, targets, *args):
        tensor_lists.clear_grads(targets)
        accumulate(self, targets, *args)


@caught_by("cross")
def master_gradients_outlive_the_step(monkeypatch):
    monkeypatch.setattr(stepping, "_clear_master_grads", do_nothing)


@caught_by("cross")
def masters_never_copied_down(monkeypatch):
    @wrap(monkeypatch, stepping, "_fused_step")
    def _(step, record, *args):
        before = [weight.detach().clone() for weight in record.table.weights]
        step(record, *args)
        for weight, value in zip(record.table.weights, before, strict=False):
            weight.data.copy_(value)


@caught_by("cross")
def checkpoints_round_the_masters(monkeypatch):
    monkeypatch.setattr(masters, "load", do_nothing)


@caught_by("cross")
def checkpoints_round_the_optimizer_state(monkeypatch):
    @wrap(monkeypatch, takeover, "_after_loading")
    def _(after_loading, optimizer):
        after_loading(optimizer)
        for state in optimizer.state.values():
            for value in filter(torch.is_tensor, state.values()):
                value.copy_(value.half())


@caught_by("cross")
def scalers_start_afresh_on_resume(monkeypatch):
    monkeypatch.setattr(shim, "load_state_dict", do_nothing)


@caught_by("cross")
def added_group_is_dropped(monkeypatch):
    monkeypatch.setattr(takeover, "_add_param_group", do_nothing)


@caught_by("cross")
def deferred_clipping_misses_the_step(monkeypatch):
    @wrap(monkeypatch, stepping, "_fused_step")
    def _(fused_step, record, *args):
        record.master_grads.pending_clip = None
        return fused_step(record, *args)


@caught_by("sequences")
def stale_master_undoes_an_edit(monkeypatch):
    @wrap(monkeypatch, MasterSync, "pull_weight_edits")
    def _(follow, self, everything=False, final=False):
        if everything:
            follow(self, everything)


@caught_by("sequences")
def exception_loses_earlier_gradients(monkeypatch):
    @wrap(monkeypatch, GradStash, "abandon")
    def _(abandon, self):
        self.earlier = [None] * len(self.earlier)
        abandon(self)
