"""A sharded model must train as one float32 process does on the samples of all ranks."""

import contextlib
import itertools
import warnings
from dataclasses import dataclass, fields

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoints
from torch import nn
from torch.distributed import fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh

import shim as amp
from matrix.distributed.conftest import Cluster
from matrix.distributed.scenario import FIRST_SCALE, batch, loss_of, snapshot
from shim import optimizers
from shim.core.replicas import shards
from shim.kernels import plain
from shim.parallel.LARC import LARC
from shim.torch_private import RELEASE
from shim.torch_private.fsdp import dtensor_class

pytestmark = pytest.mark.skipif(RELEASE < (2, 6), reason="fully_shard is public from torch 2.6 on")

STEPS = 4
MAX_NORM = 0.3
TOLERANCE = {"O0": 1e-4, "O1": 1e-2, "O4": 6e-2}  # of the norm of all updates
OPTIMIZERS = {
    "SGD": lambda params: torch.optim.SGD(params, 0.1, momentum=0.5, dampening=0.2, weight_decay=0.1),
    "AdamW": lambda params: torch.optim.AdamW(params, 0.01, eps=0.01),
    "RMSprop": lambda params: torch.optim.RMSprop(params, 0.01, eps=0.1),
    "FusedSGD": lambda params: optimizers.FusedSGD(params, 0.1, momentum=0.5),
    "FusedAdam": lambda params: optimizers.FusedAdam(params, 0.01, eps=0.01),
    "FusedAdagrad": lambda params: optimizers.FusedAdagrad(params, eps=0.1),
    "FusedLAMB": lambda params: optimizers.FusedLAMB(params, 0.05, eps=0.01, max_grad_norm=MAX_NORM),
    "FusedNovoGrad": lambda params: optimizers.FusedNovoGrad(params, 0.05),
    "FusedNovoGrad-max": lambda params: optimizers.FusedNovoGrad(params, 0.05, norm_type=0),
    "LARC": lambda params: LARC(torch.optim.SGD(params, 1.0, weight_decay=0.1)),
}
ENGINES = ("fully_shard", "FSDP", "FSDP-flat")


@pytest.fixture(
    params=[
        pytest.param(Cluster("cpu", "gloo", 2), id="cpu-gloo2"),
        pytest.param(Cluster("cuda", "nccl", 1), id="cuda-nccl1", marks=pytest.mark.gpu),
    ]
)
def cluster(request):
    """On a GPU, torch's sharding engines are made for NCCL."""
    return request.param


class Net(nn.Module):
    """No size divides evenly by two ranks, and `gain` lies on one rank alone."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gain = nn.Parameter(torch.ones(1))
        self.trunk, self.head = nn.Linear(4, 7), nn.Linear(7, 3)

    def forward(self, x):
        return self.head(self.trunk(x).tanh()) * self.gain


@dataclass(frozen=True)
class Case:
    """Each step accumulates a pass for each letter of `passes`: r is reduced, n under no_sync, d has delay_unscale.

    engine: fully_shard, FSDP (with the original parameters) or FSDP-flat. `variant` is one of its options.
    overflow: in step 1, the first rank spoils the gradient of one row of one weight, in this pass.
    zero: None before the forward, "in_place", or "late" for None between the forward and the backward.
    """

    level: str
    engine: str
    optimizer: str = "SGD"
    variant: str | None = None
    passes: str = "r"
    overflow: int | None = None
    clip: str | None = None
    zero: str | None = None

    @property
    def axes(self):
        return {"level": self.level}

    def __str__(self):
        changed = [f"{f.name}={value}" for f in fields(self)[2:] if (value := getattr(self, f.name)) != f.default]
        return "-".join([self.level, self.engine, *changed])


def shard(model, device, engine, variant=None, level="O1"):
    half = dict(param_dtype=torch.bfloat16 if level == "O4" else torch.float16, reduce_dtype=torch.float32)
    if engine == "fully_shard":
        size = dist.get_world_size()
        hybrid = init_device_mesh(device, (size, 1), mesh_dim_names=("copy", "shard")) if variant == "copies" else None
        options = {"mesh": hybrid or init_device_mesh(device, (size,))}
        options |= {"mp_policy": fsdp.MixedPrecisionPolicy(**half)} if variant == "half" else {}
        options |= {"offload_policy": fsdp.CPUOffloadPolicy(device == "cuda")} if variant == "offload" else {}
        fsdp.fully_shard(model.trunk, **options)
        return fsdp.fully_shard(model, **options)
    strategy = {"copies": "NO_SHARD", "keep": "SHARD_GRAD_OP"}.get(variant, "FULL_SHARD")
    if engine == "FSDP-flat":  # its constructor makes views of the flat parameter, on another stream than its forward
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")
    warnings.filterwarnings("ignore", ".*NO_SHARD")  # deprecated, and chosen for a single rank
    return fsdp.FullyShardedDataParallel(
        model,
        sharding_strategy=fsdp.ShardingStrategy[strategy],
        # Without a mesh, torch's checkpoints don't load on a rank that has no part of some parameter.
        device_mesh=init_device_mesh(device, (dist.get_world_size(),)),
        cpu_offload=fsdp.CPUOffload(variant == "offload"),
        auto_wrap_policy=lambda module, recurse, nonwrapped_numel: recurse or module is model.trunk,
        mixed_precision=fsdp.MixedPrecision(**half) if variant == "half" else None,
        device_id=torch.empty(0, device=device).device,
        use_orig_params=engine == "FSDP",
    )


def whole_weights(model):
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with fsdp.FullyShardedDataParallel.summon_full_params(model):
            named = {name.replace("_fsdp_wrapped_module.", ""): p.clone() for name, p in model.named_parameters()}
    else:
        named = {name: p.full_tensor() if type(p) is dtensor_class() else p for name, p in model.named_parameters()}
    return torch.cat([weight.flatten() for weight in snapshot(named[name] for name in sorted(named))])


@contextlib.contextmanager
def no_sync(model):
    if isinstance(model, fsdp.FullyShardedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def start(device, case):
    model = shard(Net().to(device), device, case.engine, case.variant, case.level)
    optimizer = OPTIMIZERS[case.optimizer](model.parameters())
    return amp.initialize(model, optimizer, opt_level=case.level, max_loss_scale=FIRST_SCALE, verbosity=0)


def clip(kind, model, optimizer):
    if kind == "own":
        return model.clip_grad_norm_(MAX_NORM)
    if kind in ("amp", "largest"):
        return amp.clip_grad_norm_(optimizer, MAX_NORM, torch.inf if kind == "largest" else 2)
    params = model.parameters() if kind == "model" else amp.master_params(optimizer)
    norm = nn.utils.clip_grad_norm_(params, MAX_NORM)
    return norm.full_tensor() if type(norm) is dtensor_class() else norm


def train(device, case, model, optimizer, steps):
    norms = []
    for step in steps:
        if case.zero != "late":
            optimizer.zero_grad(set_to_none=case.zero != "in_place")
        for micro, kind in enumerate(case.passes):
            x, target = (tensor.to(device) for tensor in batch(step, micro, dist.get_rank()))
            with no_sync(model) if kind == "n" else contextlib.nullcontext():
                output = model(x).float()
                loss = loss_of(output, target) / len(case.passes)
                if (step, micro, dist.get_rank()) == (1, case.overflow, 0):
                    loss = loss + 40 * output[:, 2].sum()
                if case.zero == "late" and micro == 0:
                    optimizer.zero_grad(set_to_none=True)
                with amp.scale_loss(loss, optimizer, delay_unscale=kind == "d") as scaled:
                    scaled.backward()
        if case.clip:
            norms.append(float(clip(case.clip, model, optimizer)))
        optimizer.step()
    return norms


def run(device, case):
    with pytest.MonkeyPatch.context() as patch:
        if (device, case.variant) == ("cpu", "offload"):  # FSDP's offload takes a GPU for granted
            patch.setattr(torch.Tensor, "pin_memory", lambda self: self)
            patch.setattr(torch.Tensor, "record_stream", lambda self, stream: None)
            patch.setattr(torch.cpu.Stream, "synchronize", lambda self: None, raising=False)
        model, optimizer = start(device, case)
        norms = train(device, case, model, optimizer, range(STEPS))
        return whole_weights(model), norms, amp.state_dict()["loss_scaler0"]


def expected(case, ranks):
    model, norms = Net(), []
    optimizer = OPTIMIZERS[case.optimizer](model.parameters())
    for step in range(STEPS):
        optimizer.zero_grad()
        samples = [batch(step, *where) for where in itertools.product(range(len(case.passes)), range(ranks))]
        x, target = map(torch.cat, zip(*samples, strict=True))
        loss_of(model(x), target).backward()
        order = torch.inf if case.clip == "largest" else 2
        norms += [float(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM, order))] if case.clip else []
        if case.overflow is None or step != 1:
            optimizer.step()
    return whole_weights(model), norms


def each(**axes):
    return [Case(**dict(zip(axes, values, strict=True))) for values in itertools.product(*axes.values())]


CASES = [
    *each(level=["O1"], engine=ENGINES[:1], optimizer=OPTIMIZERS, overflow=[0]),
    *each(level=["O1"], engine=ENGINES[1:2], optimizer=["AdamW", "FusedLAMB", "FusedNovoGrad", "LARC"], overflow=[0]),
    *each(level=["O1"], engine=ENGINES, passes=["rdnr"], overflow=[1], zero=["late"], clip=["masters"]),
    *each(level=["O1"], engine=ENGINES, passes=["rr"], overflow=[0], zero=["in_place"], clip=["largest"]),
    *each(level=["O1"], engine=ENGINES[:2], variant=["half", "copies"], passes=["rnr"], overflow=[1], clip=["amp"]),
    *each(level=["O4"], engine=ENGINES[:2], optimizer=["FusedLAMB"], passes=["nr"], clip=["model"]),
    Case("O1", "FSDP", variant="keep", passes="rnr", overflow=0, clip="own"),
    Case("O1", "fully_shard", "FusedLAMB", variant="offload", overflow=0),
    Case("O1", "FSDP", "FusedLAMB", variant="offload", overflow=0),
]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_it_trains_as_float32_does(case, cluster, on_ranks):
    results, (wanted, wanted_norms) = on_ranks(run, case), expected(case, cluster.size)
    for weights, norms, scaler in results:
        assert (weights - wanted).norm() < TOLERANCE[case.level] * (wanted - whole_weights(Net())).norm()
        taken = [step for step in range(len(norms)) if case.overflow is None or step != 1]
        assert [norms[i] for i in taken] == pytest.approx([wanted_norms[i] for i in taken], rel=TOLERANCE[case.level])
        assert scaler == results[0][2]
        if case.level == "O1":
            assert scaler["loss_scale"] == FIRST_SCALE / (1 if case.overflow is None else 2)


def run_beside_another_scale(device, case):
    """Another optimizer's overflow halves the shared scale while FSDP holds scaled gradients."""
    model, optimizer = start(device, case)
    other = nn.Linear(1, 1).to(device)
    _, (_, stepper) = amp.initialize(
        [model, other],
        [optimizer, torch.optim.SGD(other.parameters(), 0.1)],
        opt_level="O1",
        max_loss_scale=FIRST_SCALE,
        verbosity=0,
    )

    def overflow(*_):
        with amp.scale_loss(other.bias.sum() * torch.inf, stepper) as scaled:
            scaled.backward()
        stepper.step()

    model.register_forward_hook(overflow)
    train(device, case, model, optimizer, range(STEPS))
    return whole_weights(model), amp.status(optimizer).loss_scale


@pytest.mark.parametrize("case", each(level=["O1"], engine=ENGINES[:2], passes=["nr"]), ids=str)
def test_the_scale_may_change_during_accumulation(case, cluster, on_ranks):
    wanted, _ = expected(case, cluster.size)
    for weights, scale in on_ranks(run_beside_another_scale, case):
        assert (weights - wanted).norm() < TOLERANCE["O1"] * (wanted - whole_weights(Net())).norm()
        assert scale == FIRST_SCALE / 2 ** (2 * STEPS)


def run_tensor_parallel(device, case):
    """`gain` stays a plain tensor, and the head's gradients come out as each rank's term of a sum."""
    from torch.distributed.tensor import Replicate, Shard, distribute_module

    mesh, model = init_device_mesh(device, (dist.get_world_size(),)), Net().to(device)
    model.gain.register_hook(lambda grad: dist.all_reduce(grad := grad / dist.get_world_size()) or grad)
    for layer in model.trunk, model.head:
        distribute_module(
            layer,
            mesh,
            input_fn=lambda _, inputs, mesh: dtensor_class().from_local(inputs[0], mesh, [Shard(0)]),
            output_fn=lambda _, output, mesh: output.redistribute(mesh, [Shard(0)]).to_local(),
        )
        for param in layer.parameters():
            assert param.placements == (Replicate(),)
            param.register_hook(lambda grad: grad / dist.get_world_size())
    optimizer = OPTIMIZERS[case.optimizer](model.parameters())
    amp.initialize(model, optimizer, opt_level=case.level, max_loss_scale=FIRST_SCALE, verbosity=0)
    train(device, case, model, optimizer, range(STEPS))
    return whole_weights(model)


@pytest.mark.parametrize(
    "case", each(level=["O1"], engine=["DTensor"], optimizer=["FusedLAMB"], passes=["rr"]), ids=str
)
def test_partial_gradients_and_plain_parameters_share_an_optimizer(case, cluster, on_ranks):
    wanted, _ = expected(case, cluster.size)
    for weights in on_ranks(run_tensor_parallel, case):
        assert (weights - wanted).norm() < TOLERANCE["O1"] * (wanted - whole_weights(Net())).norm()


def resume(device, case, folder):
    def state(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    warnings.filterwarnings("ignore", module="torch.distributed")  # of FSDP's ShardedTensors, and of a single rank
    model, optimizer = start(device, case)
    train(device, case, model, optimizer, range(3))
    checkpoints.save(state(model, optimizer), checkpoint_id=folder)
    scalers = amp.state_dict()
    train(device, case, model, optimizer, range(3, 6))
    straight = whole_weights(model), amp.state_dict()

    del model, optimizer
    model, optimizer = start(device, case)
    checkpoints.load(saved := state(model, optimizer), checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"])
    amp.load_state_dict(scalers)
    train(device, case, model, optimizer, range(3, 6))
    return straight, (whole_weights(model), amp.state_dict())


ON_KERNELS = ["SGD", "AdamW", "FusedSGD", "FusedAdam", "FusedLAMB", "FusedNovoGrad", "FusedAdagrad"]
RESUMED = [
    *each(level=["O1"], engine=ENGINES[:2], optimizer=["AdamW", "FusedAdam", "FusedNovoGrad"], overflow=[0]),
    Case("O1", "FSDP-flat", "FusedAdam", overflow=0),
]


@pytest.mark.parametrize("case", RESUMED, ids=str)
def test_a_sharded_checkpoint_resumes_exactly(case, on_ranks, tmp_path):
    for straight, resumed in on_ranks(resume, case, tmp_path):
        torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def rows_left_to_torch(device, case):
    model, optimizer = start(device, case)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain, "apply", lambda name, *args: left.append(name))
        left = []
        train(device, case, model, optimizer, range(2))
    return left


@pytest.mark.parametrize("case", each(level=["O1"], engine=ENGINES[:1], optimizer=ON_KERNELS, clip=["amp"]), ids=str)
def test_dtensors_run_on_our_kernels(case, on_ranks):
    assert not any(on_ranks(rows_left_to_torch, case))


def refusal(device, engine, level, shard_first):
    model = Net().to(device)
    model = shard(model, device, engine) if shard_first else model
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with pytest.raises(RuntimeError) as caught:
        amp.initialize(model, optimizer, opt_level=level, verbosity=0)
        model = shard(model, device, engine)
        train(device, Case(level, engine), model, optimizer, range(1))
    return str(caught.value), {param.dtype for param in model.parameters()}


@pytest.mark.parametrize("shard_first", [True, False])
@pytest.mark.parametrize(("engine", "level"), [("fully_shard", "O2"), ("FSDP", "O5"), ("FSDP-flat", "O3")])
def test_half_weights_are_left_to_fsdp(engine, level, shard_first, on_ranks):
    for message, dtypes in on_ranks(refusal, engine, level, shard_first):
        assert f"MixedPrecisionPolicy(param_dtype=torch.{'bfloat16' if level == 'O5' else 'float16'}" in message
        assert dtypes == {torch.float32} or not shard_first


@pytest.mark.parametrize("engine", ["fully_shard", "FSDP-flat"])
def test_an_optimizer_from_before_the_sharding_is_refused(engine, on_ranks):
    for message, _ in on_ranks(refusal, engine, "O1", False):
        assert "Shard the model first" in message


def interrupted(device, engine):
    """The gradients after a pass, and again after one that fails."""
    model = shard(Net().to(device), device, engine)
    optimizer, other = (torch.optim.SGD(params, 0.1) for params in (model.parameters(), nn.Linear(1, 1).parameters()))
    amp.initialize(model, [optimizer, other], opt_level="O1", num_losses=2, max_loss_scale=FIRST_SCALE, verbosity=0)
    x, target = (tensor.to(device) for tensor in batch(0, 0, 0))

    def backward(optimizer, then=lambda: None, **options):
        with amp.scale_loss(loss_of(model(x), target), optimizer, **options) as scaled:
            scaled.backward()
            then()
        return snapshot(shards.local([param.grad for param in model.parameters()]))

    before = backward(optimizer)
    with pytest.raises(ZeroDivisionError):
        backward(optimizer, then=lambda: 1 / 0)
    after = snapshot(shards.local([param.grad for param in model.parameters()]))
    with no_sync(model):
        backward(optimizer)
    with pytest.raises(RuntimeError, match="no_sync"):
        optimizer.step()
    with pytest.raises(RuntimeError, match="same loss_id"):
        backward(optimizer, loss_id=1)
    with pytest.raises(RuntimeError, match="whose optimizer was not passed"):
        backward(other, model=model)
    return before, after


@pytest.mark.parametrize("engine", ENGINES[:2])
def test_a_failed_pass_is_taken_back_and_misuse_is_named(engine, on_ranks):
    for before, after in on_ranks(interrupted, engine):
        torch.testing.assert_close(after, before, rtol=0, atol=0)


def step_without_waiting(device, case):
    model, optimizer = start(device, case)
    train(device, case, model, optimizer, range(2))
    x, target = (tensor.to(device) for tensor in batch(0, 0, 0))
    before = whole_weights(model)
    warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with amp.scale_loss(loss_of(model(x), target), optimizer) as scaled:
            scaled.backward()
        amp.clip_grad_norm_(optimizer, MAX_NORM)
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return bool((whole_weights(model) != before).all())


@pytest.mark.gpu
@pytest.mark.parametrize("case", each(level=["O1"], engine=ENGINES[:2], optimizer=["AdamW", "FusedLAMB"]), ids=str)
def test_a_step_never_waits_for_the_gpu_under_nccl(case, ranks_for):
    assert ranks_for(1, "nccl").run(step_without_waiting, "cuda", case) == [True]
