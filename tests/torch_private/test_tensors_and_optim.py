"""Fails when torch changes a private name that the core relies on."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.join import Join

from shim.core.weights import masters
from shim.torch_private import distributed, optim, tensors


@pytest.fixture
def sgd():
    return torch.optim.SGD([torch.ones(1, requires_grad=True)], 0.1)


def test_zero_all_and_version():
    tensor = torch.ones(2)
    tensors.zero_all([tensor])
    assert tensor.tolist() == [0, 0]
    assert getattr(tensor, tensors.VERSION) + 1 == getattr(tensor.add_(1), tensors.VERSION)


def test_masters_keep_the_foreach_path(monkeypatch):
    from torch.optim import optimizer

    monkeypatch.setattr(optimizer, "_get_foreach_kernels_supported_devices", lambda: ["cpu"])
    assert optimizer._default_to_fused_or_foreach([masters.for_optimizer(torch.ones(1).half())], False) == (False, True)


def test_hooks_can_be_taken_off_a_step_and_put_on_another(sgd):
    heard = []
    assert optim.takes_hooks(sgd) and not optim.has_post_hooks(sgd)
    sgd.register_step_post_hook(lambda *_: heard.append("hook"))
    assert optim.has_post_hooks(sgd)
    optim.without_step_hooks(type(sgd).step)(sgd)
    optim.with_step_hooks(lambda _: heard.append("step"))(sgd)
    assert heard == ["step", "hook"]


def test_a_profiler_or_a_hook_observes_the_step(sgd):
    assert not optim.is_observed(sgd)
    with torch.autograd.profiler.profile():
        assert optim.is_observed(sgd)
    with sgd.register_step_pre_hook(print):
        assert optim.is_observed(sgd)


def test_only_a_schedulers_wrapper_is_seen_through(sgd):
    torch.optim.lr_scheduler.StepLR(sgd, 1)
    assert optim.only_scheduled(sgd)
    sgd.step = lambda: None
    assert not optim.only_scheduled(sgd)


def test_a_patch_that_copies_its_name_from_torchs_step_is_not_taken_for_it(sgd):
    own = optim.without_step_hooks(type(sgd).step)
    assert optim.is_defined_by(own, "torch.optim")
    assert not optim.is_defined_by(functools.wraps(own)(lambda self: own(self)), "torch.optim")


def test_a_marked_step_keeps_schedulers_quiet(sgd):
    sgd.step = step = optim.reports_to_schedulers(lambda: optim.note_step(sgd))
    schedule = torch.optim.lr_scheduler.StepLR(sgd, 1)
    sgd.step()
    schedule.step()
    assert sgd.step is step


def test_grad_scaler_hands_over_its_tensors(sgd):
    seen, scaler = [], torch.amp.GradScaler("cpu", init_scale=4)
    optim.accept_grad_scaler(sgd)
    sgd.step = lambda: seen.extend([sgd.grad_scale.item(), sgd.found_inf.item()])
    scaler.scale(sgd.param_groups[0]["params"][0].sum()).backward()
    scaler.step(sgd)
    assert seen == [4, 0]


def test_ddp_ignores_and_joins(one_rank):
    model = nn.Linear(1, 1)
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["bias"])
    assert [id(p) for p in distributed.reduced_parameters(model)] == [id(model.weight)]
    ddp = nn.parallel.DistributedDataParallel(model)
    assert not distributed.may_leave_early(ddp)
    with Join([ddp]):
        assert distributed.may_leave_early(ddp)
    assert not distributed.may_leave_early(ddp)
    with Join([ddp], throw_on_early_termination=True):
        assert not distributed.may_leave_early(ddp)
