"""Habits of Apex scripts that torch's DDP refuses or gets wrong. Gradients must be the mean of the ranks' own."""

import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from matrix.distributed.scenario import Net, batch, snapshot
from shim.parallel import DistributedDataParallel, Reducer
from shim.parallel.distributed import flat_dist_call


class Checkpointed(nn.Module):
    def __init__(self, seed, shared):
        super().__init__()
        torch.manual_seed(seed)
        first = nn.Linear(4, 4)
        self.layers = nn.ModuleList([first, first if shared else nn.Linear(4, 4)])

    def forward(self, x):
        x = x.clone().requires_grad_()
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=True)
        return {"outputs": [x]}


def two_backwards(model, inner, x, rank):
    output = model(x)
    output.sum().backward(retain_graph=True)
    output.square().sum().backward()


def two_forwards(model, inner, x, rank):
    (model(x, side=True).sum() + model(2 * x).square().sum()).backward()


def forward_on_one_rank_only(model, inner, x, rank):
    for _ in range(2):
        if rank == 0:
            model(x)
        model(x).sum().backward()


def inner_module(model, inner, x, rank):
    inner(x).sum().backward()


def parameter_in_the_loss(model, inner, x, rank):
    (model(x).sum() + (inner.side.weight * x[0]).sum()).backward()


def gradient_penalty(model, inner, x, rank):
    loss = model(x).square().sum()
    (grad,) = torch.autograd.grad(loss, inner.trunk.weight, create_graph=True)
    (loss + grad.square().sum()).backward()


def branch_on_one_rank(model, inner, x, rank):
    for _ in range(2):
        model(x, side=rank == 0).sum().backward()


def frozen_later(model, inner, x, rank):
    inner.trunk.requires_grad_(False)
    model(x).sum().backward()


def after_a_failed_backward(model, inner, x, rank):
    def fail(_):
        raise MemoryError

    output = model(x)
    output.register_hook(fail)
    with pytest.raises(MemoryError):
        output.sum().backward()
    model(x).sum().backward()


def checkpoints(model, inner, x, rank):
    model(x)["outputs"][0].square().sum().backward()


HABITS = [
    two_backwards,
    two_forwards,
    forward_on_one_rank_only,
    inner_module,
    parameter_in_the_loss,
    gradient_penalty,
    branch_on_one_rank,
    frozen_later,
    after_a_failed_backward,
    checkpoints,
]


def build(habit, seed, shared):
    return Checkpointed(seed, shared) if habit is checkpoints else Net(seed, branches=True)


def wrapped_gradients(device, habit, options, shared=False, copied=False):
    rank = dist.get_rank()
    model = DistributedDataParallel(build(habit, rank, shared).to(device), **options)
    if copied:
        model = copy.deepcopy(model)
    habit(model, model.module, batch(0, 0, rank)[0].to(device), rank)
    return snapshot(p.grad for p in model.parameters())


def check(results, habit, shared=False, average=True):
    model = build(habit, 0, shared)
    for rank in range(len(results)):
        habit(model, model, batch(0, 0, rank)[0], rank)
    want = [None if p.grad is None else p.grad / (len(results) if average else 1) for p in model.parameters()]
    for grads in results:
        torch.testing.assert_close(grads, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"message_size": 10}, {"delay_allreduce": True}], ids=["overlapped", "delayed"])
@pytest.mark.parametrize("habit", HABITS)
def test_habit(habit, options, on_ranks):
    check(on_ranks(wrapped_gradients, habit, options), habit)


@pytest.mark.parametrize("delay", [False, True], ids=["overlapped", "delayed"])
def test_nested_backwards_are_summed_once(delay, on_ranks):
    options = {"gradient_average": False, "delay_allreduce": delay}
    check(on_ranks(wrapped_gradients, checkpoints, options), checkpoints, average=False)


def test_a_copy_reduces_as_the_original_would(on_ranks):
    options = {"gradient_average": False}
    check(on_ranks(wrapped_gradients, two_forwards, options, False, True), two_forwards, average=False)


def refuses_shared(device):
    with pytest.raises(RuntimeError, match="delay_allreduce=True"):
        wrapped_gradients(device, checkpoints, {}, shared=True)


def test_weights_shared_by_reentrant_checkpoints_need_the_delay(on_ranks):
    check(on_ranks(wrapped_gradients, checkpoints, {"delay_allreduce": True}, True), checkpoints, shared=True)
    on_ranks(refuses_shared)


def switched_after_forward(device):
    rank = dist.get_rank()
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False).to(device))
    seen = []
    for switch in model.disable_allreduce, model.enable_allreduce:
        output = model(torch.full((1,), 2.0 * rank, device=device))
        switch()
        output.sum().backward()
        seen.append(model.module.weight.grad.item())
    return seen


def test_the_switch_counts_at_backward(cluster, on_ranks):
    assert on_ranks(switched_after_forward) == [[2 * rank, 2 * (cluster.size - 1)] for rank in range(cluster.size)]


def buffer_after_training(device):
    norm = nn.BatchNorm1d(1, momentum=0.0).to(device)
    norm.running_mean += dist.get_rank()
    model = DistributedDataParallel(norm)
    for _ in range(2):
        model(torch.randn(3, 1, device=device)).sum().backward()
    return norm.running_mean.item()


def test_buffers_stay_local(cluster, on_ranks):
    assert on_ranks(buffer_after_training) == list(range(cluster.size))


def dropped_wrapper(device):
    layer = nn.Linear(1, 1, bias=False).to(device)
    model = DistributedDataParallel(layer)
    output = model(torch.full((1,), float(dist.get_rank()), device=device))
    alive = weakref.ref(model)
    del model
    gc.collect()
    output.sum().backward()
    return alive() is None, layer.weight.grad.item()


def test_a_dropped_wrapper_is_freed_and_reduces_nothing(cluster, on_ranks):
    assert on_ranks(dropped_wrapper) == [(True, rank) for rank in range(cluster.size)]


def large_half_gradient(device):
    model = DistributedDataParallel(nn.Linear(1, 1, bias=False).to(device).half(), allreduce_always_fp32=True)
    model(torch.full((1,), 60000.0, device=device).half()).backward(torch.ones(1, device=device).half())
    return model.module.weight.grad.item()


def test_a_float32_allreduce_holds_sums_beyond_float16(cluster, on_ranks):
    assert on_ranks(large_half_gradient) == [60000.0] * cluster.size


def bad_options(device):
    for name in "message_size", "gradient_predivide_factor":
        with pytest.raises(ValueError, match=f"{name} must be a positive number, not 0"):
            DistributedDataParallel(nn.Linear(1, 1).to(device), **{name: 0})
    with pytest.raises(NotImplementedError, match="the same number of batches"):
        DistributedDataParallel(nn.Linear(1, 1).to(device)).join()


def test_bad_options_are_refused(on_ranks):
    on_ranks(bad_options)


def manually_reduced(device):
    rank = dist.get_rank()
    model = Net(rank, branches=True).to(device)
    reducer = Reducer(model)
    two_forwards(model, model, batch(0, 0, rank)[0].to(device), rank)
    reducer.reduce()
    return snapshot(p.grad for p in model.parameters())


def test_reducer_broadcasts_and_averages(on_ranks):
    check(on_ranks(manually_reduced), two_forwards)


def mixed_tensors(rank):
    return [torch.arange(6.0).view(2, 3).t() + rank, torch.tensor(4.0 * rank).half(), torch.ones(2) * rank]


def flat_calls(device):
    averaged, listed, broadcast = ([t.to(device) for t in mixed_tensors(dist.get_rank())] for _ in range(3))
    flat_dist_call(averaged, dist.all_reduce)
    Reducer(listed).reduce()
    flat_dist_call(broadcast, dist.broadcast, (dist.get_world_size() - 1,))
    return [snapshot(tensors) for tensors in (averaged, listed, broadcast)]


def test_flat_dist_call(cluster, on_ranks):
    mean, last = mixed_tensors((cluster.size - 1) / 2), mixed_tensors(cluster.size - 1)
    torch.testing.assert_close(on_ranks(flat_calls), [[mean, mean, last]] * cluster.size)


class Branch(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.main, self.side = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, side):
        return self.side(self.main(x)) if side else self.main(x)


def chained(first, second, x, rank):
    second(first(x, True), rank == 0).square().sum().backward()


def chained_gradients(device):
    first, second = (DistributedDataParallel(Branch(seed).to(device)) for seed in range(2))
    chained(first, second, batch(0, 0, dist.get_rank())[0].to(device), dist.get_rank())
    return snapshot(p.grad for model in (first, second) for p in model.parameters())


def test_two_wrappers_keep_their_buckets_apart_when_a_rank_skips_a_branch(cluster, on_ranks):
    models = Branch(0), Branch(1)
    for rank in range(cluster.size):
        chained(*models, batch(0, 0, rank)[0], rank)
    want = [p.grad / cluster.size for model in models for p in model.parameters()]
    torch.testing.assert_close(on_ranks(chained_gradients), [want] * cluster.size, rtol=1e-4, atol=1e-4)


def sparse_gradients(device):
    model = nn.ModuleList(nn.Embedding(3, 1, sparse=True) for _ in range(3)).to(device)
    wrapper, row = DistributedDataParallel(model), torch.tensor([1], device=device)
    (model[0](row) + (model[1](row) if dist.get_rank() == 0 else 0)).sum().backward()
    return [None if p.grad is None else p.grad.to_dense().flatten().tolist() for p in wrapper.parameters()]


def test_a_sparse_embedding_may_go_unused(ranks_for):
    """NCCL has no sparse all-reduce."""
    assert ranks_for(2, "gloo").run(sparse_gradients, "cpu") == [[[0, 1, 0], [0, 0.5, 0], None]] * 2
