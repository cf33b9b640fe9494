"""SyncBatchNorm on each rank's share must equal torch's batch norm, in float64, on the joined batch."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shim as amp
from matrix.distributed.scenario import snapshot
from shim.parallel import DistributedDataParallel, SyncBatchNorm, convert_syncbn_model, create_syncbn_process_group

CHANNELS = 3
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}


@dataclass(frozen=True)
class Case:
    sizes: tuple = (4, 4)
    space: tuple = (2, 5)
    dtype: torch.dtype = torch.float32
    layer_dtype: torch.dtype = torch.float32
    affine: bool = True
    track: bool = True
    momentum: float | None = 0.3
    channel_last: bool = False
    fuse_relu: bool = False
    residual: bool = False
    layout: torch.memory_format = torch.contiguous_format
    level: str | None = None


BARE = {"affine": False, "track": False}
CASES = {
    "plain": Case(),
    "2d": Case(space=()),
    "5d": Case(space=(2, 1, 3)),
    "no_affine": Case(affine=False),
    "no_running_statistics": Case(track=False),
    "bare": Case(**BARE),
    "cumulative": Case(momentum=None),
    "unequal": Case(sizes=(7, 2)),
    "one_sample_on_a_rank": Case(sizes=(3, 1), space=()),
    "empty_on_a_rank": Case(sizes=(3, 0)),
    "half": Case(dtype=torch.float16),
    "half-no_affine": Case(dtype=torch.float16, affine=False),
    "half-bare-unequal": Case(dtype=torch.float16, sizes=(7, 2), **BARE),
    "half-bare-O1": Case(dtype=torch.float16, level="O1", **BARE),
    "half-O1": Case(dtype=torch.float16, level="O1"),
    "half_layer": Case(dtype=torch.float16, layer_dtype=torch.float16),
    "bfloat16": Case(dtype=torch.bfloat16),
    "double": Case(dtype=torch.float64, layer_dtype=torch.float64),
    "channels_last_memory": Case(layout=torch.channels_last),
    "channel_last": Case(channel_last=True, sizes=(2, 5)),
    "fuse_relu": Case(fuse_relu=True),
    "channel_last-fuse_relu-residual": Case(channel_last=True, fuse_relu=True, residual=True),
}


def draw(case, ranks, step):
    """The joined input, residual and output gradient. Each rank's share has a mean of its own."""
    generator = torch.Generator().manual_seed(step)
    shape = sum(case.sizes[:ranks]), CHANNELS, *case.space
    x, z, grad = (torch.randn(shape, generator=generator) for _ in range(3))
    x[case.sizes[0] :] += 2
    return [tensor.to(case.dtype) for tensor in (x, z, grad)]


def grad_of(tensor):
    """On CUDA, a rank with an empty batch gets no gradients."""
    return torch.zeros_like(tensor) if tensor.grad is None else tensor.grad


def exercise(layer, forward, batches):
    """Trains on all batches but the last, and evaluates on that."""
    if layer.affine:
        layer.load_state_dict({"weight": torch.tensor([0.5, -1, 2]), "bias": torch.tensor([1, 0, -0.25])}, strict=False)
    shares = []
    for step, (x, z, grad) in enumerate(batches):
        layer.train(step < len(batches) - 1)
        output = forward(x.requires_grad_(), z)
        assert output.dtype == x.dtype
        if layer.training:
            output.backward(grad)
            shares += [output, grad_of(x)]
    return {
        "shares": snapshot(shares),
        "evaluation": snapshot([output]),
        "grads": snapshot(map(grad_of, layer.parameters())),
        "buffers": snapshot(layer.buffers()),
    }


def on_a_rank(device, case):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    layer = SyncBatchNorm(
        CHANNELS, 1e-3, case.momentum, case.affine, case.track, None, case.channel_last, case.fuse_relu
    )
    layer.to(device, case.layer_dtype)
    if case.level:
        amp.initialize(nn.Linear(1, 1).to(device), opt_level=case.level, verbosity=0)

    def forward(x, z):
        if case.channel_last:
            x, z = x.movedim(1, -1).contiguous(), z.movedim(1, -1).contiguous()
        output = layer(x, z) if case.residual else layer(x)
        return output.movedim(-1, 1) if case.channel_last else output

    def share(tensor):
        return tensor.split(case.sizes[:ranks])[rank].to(device, memory_format=case.layout, copy=True)

    batches = [[share(tensor) for tensor in draw(case, ranks, step)] for step in range(2)]
    result = exercise(layer, forward, [*batches, [tensor.to(device) for tensor in draw(case, ranks, 2)]])
    return {key: [tensor.double() for tensor in tensors] for key, tensors in result.items()}


def joined(case, ranks):
    layer = nn.BatchNorm1d(CHANNELS, 1e-3, case.momentum, case.affine, case.track).double()

    def forward(x, z):
        output = layer(x.reshape(len(x), CHANNELS, math.prod(case.space))).view_as(x)
        output = output + z if case.residual else output
        return output.relu() if case.fuse_relu else output

    return exercise(layer, forward, [[tensor.double() for tensor in draw(case, ranks, step)] for step in range(3)])


@pytest.mark.parametrize("name", CASES)
def test_equals_batch_norm_on_the_joined_batch(name, cluster, on_ranks):
    case = CASES[name]
    results, want = on_ranks(on_a_rank, case), joined(case, cluster.size)

    def check(found, key, dtype):
        limit = TOLERANCE[dtype]
        torch.testing.assert_close(found, want[key], rtol=limit, atol=limit, check_dtype=False)

    check([torch.cat(shares) for shares in zip(*(r["shares"] for r in results), strict=True)], "shares", case.dtype)
    check([sum(grads) for grads in zip(*(r["grads"] for r in results), strict=True)], "grads", case.dtype)
    for result in results:
        check(result["evaluation"], "evaluation", case.dtype)
        check(result["buffers"], "buffers", case.layer_dtype)


def small_net(seed):
    torch.manual_seed(seed)
    bare = nn.BatchNorm1d(6, affine=False, track_running_stats=False)
    layers = nn.Linear(4, 6, bias=False), bare, nn.Tanh(), nn.Linear(6, 5, bias=False), nn.BatchNorm1d(5)
    return nn.Sequential(*layers)


def samples(ranks):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(8 * ranks, 4, generator=generator), torch.randn(8 * ranks, 5, generator=generator)


def converted_gradients(device, level, wrapper):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = convert_syncbn_model(small_net(rank)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    amp.initialize(model, optimizer, opt_level=level, loss_scale=128.0, verbosity=0)
    model = {"apex": DistributedDataParallel, "torch": nn.parallel.DistributedDataParallel}[wrapper](model)
    x, target = (tensor.chunk(ranks)[rank].to(device) for tensor in samples(ranks))
    with amp.scale_loss((model(x).float() - target).square().mean(), optimizer) as scaled:
        scaled.backward()
    return snapshot(p.grad for p in amp.master_params(optimizer))


@pytest.mark.parametrize("wrapper", ["apex", "torch"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_converted_model_has_the_joined_batch_gradients(level, wrapper, cluster, on_ranks):
    model, (x, target) = small_net(0), samples(cluster.size)
    (model(x) - target).square().mean().backward()
    for grads in on_ranks(converted_gradients, level, wrapper):
        for grad, parameter in zip(grads, model.parameters(), strict=True):
            assert (grad - parameter.grad).norm() <= 4e-3 * parameter.grad.norm()


def running_means(device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    with pytest.raises(ValueError, match=f"divide the number of ranks, {ranks}, but is 3"):
        create_syncbn_process_group(3)
    means = []
    for size in 1, ranks, 0:
        layer = SyncBatchNorm(1, momentum=1.0, process_group=create_syncbn_process_group(size)).to(device)
        layer(torch.tensor([[-1.0], [1.0]], device=device) + rank)
        means.append(layer.running_mean.item())
    return means


def test_statistics_cover_the_process_group(cluster, on_ranks):
    everyone = (cluster.size - 1) / 2
    assert on_ranks(running_means) == [pytest.approx([rank, everyone, everyone]) for rank in range(cluster.size)]
