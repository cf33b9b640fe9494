"""Scripts in which one rank does something that the others don't. The ranks must stay identical, or be told."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shim as amp
from matrix.distributed.scenario import FIRST_SCALE, Net, batch, loss_of, snapshot
from shim.parallel import DistributedDataParallel, Reducer

WRAPPERS = {"apex": DistributedDataParallel, "torch": nn.parallel.DistributedDataParallel}
levels = pytest.mark.parametrize("level", ["O1", "O2"])


def initialized(device, level, model=None):
    model = (model or Net(dist.get_rank())).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return amp.initialize(model, optimizer, opt_level=level, verbosity=0, max_loss_scale=FIRST_SCALE)


def backward(model, optimizer, device, step, micro=0, factor=1.0, inside=None):
    x, target = (tensor.to(device) for tensor in batch(step, micro, dist.get_rank()))
    with amp.scale_loss(factor * loss_of(model(x), target), optimizer) as scaled:
        scaled.backward()
        if inside:
            inside()


def train(model, optimizer, device, steps=3, **options):
    for step in range(steps):
        optimizer.zero_grad()
        backward(model, optimizer, device, step, **options)
        optimizer.step()


def outcome(optimizer):
    scaler = amp.state_dict()["loss_scaler0"]
    return {"masters": snapshot(amp.master_params(optimizer)), "skipped": amp.status(optimizer).steps_skipped, **scaler}


def agreed(results):
    for other in results[1:]:
        torch.testing.assert_close(other, results[0], rtol=0, atol=0)
    return results[0]


def after_a_local_pass(device, level, wrapper, factor):
    model, optimizer = initialized(device, level)
    wrapped = WRAPPERS[wrapper](model)
    if dist.get_rank() == 0:
        x = batch(9, 0, 0)[0].to(device).requires_grad_()
        amp.grad(factor * model(x).float().mean(), [x])
    train(wrapped, optimizer, device)
    return outcome(optimizer)


@levels
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_scale_that_one_rank_lowered_costs_one_step(level, wrapper, cluster, on_ranks):
    result, costs = agreed(on_ranks(after_a_local_pass, level, wrapper, 1e9)), int(cluster.size > 1)
    assert (result["skipped"], result["loss_scale"]) == (costs, FIRST_SCALE / 2 / 2**costs)


@levels
def test_a_clean_pass_on_one_rank_costs_nothing(level, cluster, on_ranks):
    result = agreed(on_ranks(after_a_local_pass, level, "torch", 1.0))
    assert (result["skipped"], result["unskipped"]) == (0, 3 if cluster.size > 1 else 4)


def joined(device, level):
    model, optimizer = initialized(device, level)
    wrapped = WRAPPERS["torch"](model)
    stopped = pytest.raises(RuntimeError, match="exhausted") if dist.get_world_size() > 1 else contextlib.nullcontext()
    with stopped, wrapped.join(throw_on_early_termination=True):
        train(wrapped, optimizer, device, steps=2 + dist.get_rank())
    assert amp.status(optimizer).steps_taken == 2
    result = outcome(optimizer)
    model, optimizer = initialized(device, level)
    wrapped = WRAPPERS["torch"](model)
    with pytest.raises(ValueError, match="throw_on_early_termination=True"), wrapped.join():
        backward(model, optimizer, device, 0)
    return result


@levels
def test_join_must_stop_all_ranks_at_once(level, on_ranks):
    agreed(on_ranks(joined, level))


def unfrozen_later(device, level, frozen):
    model = Net(dist.get_rank())
    model.get_submodule(frozen).requires_grad_(False)
    model, optimizer = initialized(device, level, model)
    wrapped, start = DistributedDataParallel(model), model.trunk.weight.detach().clone()
    if frozen:
        train(wrapped, optimizer, device)
    assert not model.trunk.weight.requires_grad
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="call the wrapper itself"):
        backward(model, optimizer, device, 0)
    train(wrapped, optimizer, device)
    assert not torch.equal(model.trunk.weight, start)
    return outcome(optimizer)


@levels
@pytest.mark.parametrize("frozen", ["trunk", ""], ids=["a_layer", "everything"])
def test_what_is_unfrozen_after_wrapping_is_reduced(level, frozen, on_ranks):
    agreed(on_ranks(unfrozen_later, level, frozen))


def swapped_while_accumulating(device):
    model = Net(dist.get_rank())
    model.trunk.requires_grad_(False)
    model, optimizer = initialized(device, "O4", model)
    wrapped = DistributedDataParallel(model)
    with wrapped.no_sync():
        backward(wrapped, optimizer, device, 0)
    model.trunk.requires_grad_(True)
    model.head.requires_grad_(False)
    backward(wrapped, optimizer, device, 0, 1)
    optimizer.step()
    assert not model.head.weight.requires_grad
    return outcome(optimizer)


def test_a_layer_that_is_frozen_meanwhile_keeps_its_place_in_the_reducer(on_ranks):
    agreed(on_ranks(swapped_while_accumulating))


def with_reducer_after_a_load(device):
    model, optimizer = initialized(device, "O2")
    if dist.get_rank() == 0:
        model.load_state_dict(Net(7).state_dict())
    train(model, optimizer, device, inside=Reducer(model).reduce)
    return outcome(optimizer)


def test_reducer_shares_the_masters(on_ranks):
    agreed(on_ranks(with_reducer_after_a_load))


def reduced_after_the_block(device):
    model, optimizer = initialized(device, "O1")
    reducer = Reducer(model)
    backward(model, optimizer, device, 0, factor=1e9 if dist.get_rank() == 0 else 1.0)
    reducer.reduce()
    optimizer.step()
    return snapshot(model.parameters())


def test_an_overflow_that_reducer_spreads_after_the_block_skips_on_all(on_ranks):
    torch.testing.assert_close(agreed(on_ranks(reduced_after_the_block)), snapshot(Net(0).parameters()), rtol=0, atol=0)


def masters_broadcast_by_hand(device):
    model, optimizer = initialized(device, "O2")
    wrapped = DistributedDataParallel(model)
    train(wrapped, optimizer, device)
    if dist.get_rank() == 0:
        model.load_state_dict(Net(7).state_dict())
    for master in amp.master_params(optimizer):
        dist.broadcast(master.data, 0)
    amp.masters_to_weights(optimizer)
    train(wrapped, optimizer, device)
    return outcome(optimizer)


def test_the_documented_way_to_broadcast_in_mid_run(on_ranks):
    agreed(on_ranks(masters_broadcast_by_hand))


def accumulated_in_rebuilt_buckets(device):
    model, optimizer = initialized(device, "O2")
    wrapped = WRAPPERS["torch"](model, gradient_as_bucket_view=True)
    for micro in range(3):
        backward(wrapped, optimizer, device, 0, micro)
    optimizer.step()
    return outcome(optimizer)


def test_rebuilt_buckets_are_not_taken_for_an_edit(on_ranks):
    agreed(on_ranks(accumulated_in_rebuilt_buckets))  # a warning in a rank is an error
