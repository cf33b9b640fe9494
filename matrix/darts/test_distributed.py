"""Float32 softmax weights on half branches, and bare batch norms, under DDP and after `convert_syncbn_model`."""

import contextlib
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import shim as amp
from examples.darts.search import Search, flatten
from matrix.distributed.launch import Ranks

from .oracle import gradients_at, without_tf32
from .scenario import FORMS, LEVELS, TINY, architecture_gradient, assert_agrees, network, small

SPACE = replace(TINY, operations=("skip", "avg_pool_3", "dilated_3"))
SETUPS = [
    *((level, "torch_ddp", "local_norms") for level in LEVELS),
    *((level, "apex_ddp", "syncbn") for level in LEVELS),
    ("O1", "apex_ddp", "local_norms"),
    ("O2", "torch_ddp", "syncbn"),
]


@pytest.fixture(scope="module")
def groups():
    """Ranks by count and backend. Each group starts when first used."""
    with contextlib.ExitStack() as stack:
        yield {key: stack.enter_context(Ranks(*key, timeout=300)) for key in ((1, "gloo"), (2, "gloo"), (1, "nccl"))}


def shard(batch, rank):
    return tuple(tensor.chunk(dist.get_world_size())[rank] for tensor in batch)


def average(gradient):
    gradient = gradient.clone()
    dist.all_reduce(gradient)
    return gradient / dist.get_world_size()


def float32_gradient(start, synchronized):
    """Synchronized batch norms see the joined batch. Local ones see each rank's part."""
    model = network(start, "registered")
    parts = [start.validation] if synchronized else [shard(start.validation, r) for r in range(dist.get_world_size())]
    return torch.stack([gradients_at(model, model.named_weights(), part)[0] for part in parts]).mean(0)


@without_tf32()
def search_on_a_rank(level, form, wrapper, norms, device):
    start, rank = small(device, SPACE), dist.get_rank()
    expected = float32_gradient(start, norms == "syncbn")
    model = network(start, form)
    if norms == "syncbn":
        model = amp.parallel.convert_syncbn_model(model)
        assert isinstance(model.cells[0].newer[-1], amp.parallel.SyncBatchNorm)
    search = Search(model, level)
    search.forward = (amp.parallel if wrapper == "apex_ddp" else torch.nn.parallel).DistributedDataParallel(model)
    if form == "plain":  # DDP knows only parameters
        amp.parallel.distributed.flat_dist_call(model.architecture(), dist.broadcast, (0,))
        for tensor in model.architecture():
            tensor.register_hook(average)

    mine = replace(start, train=shard(start.train, rank), validation=shard(start.validation, rank))
    assert_agrees(architecture_gradient(search, mine, 1), expected, level)

    search.adam.param_groups[0]["lr"] = 3e-3
    architecture, losses = flatten(model.architecture()), []
    for _ in range(4):
        search.first_order_step(*mine.validation)
        losses.append(average(search.weight_step(*mine.train)).item())
    assert losses[-1] < losses[0]
    assert (flatten(model.architecture()) - architecture).abs().max() > 3e-3
    masters = [*amp.master_params(search.sgd), *amp.master_params(search.adam)]
    return flatten([*model.weights(), *model.architecture(), *masters]).cpu()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("level", "wrapper", "norms"), SETUPS)
@pytest.mark.parametrize("ranks", [1, 2], ids=["one_rank", "two_ranks"])
def test_search_trains(groups, ranks, level, form, wrapper, norms, device):
    group = groups[ranks, "nccl" if (ranks, device) == (1, "cuda") else "gloo"]  # NCCL wants a GPU for each rank
    first, *others = group.run(search_on_a_rank, level, form, wrapper, norms, device)
    assert first.isfinite().all()
    assert all(torch.equal(first, other) for other in others)
