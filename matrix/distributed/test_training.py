"""Ranks with different seeds and data must train as one process does on all the data."""

import io
from itertools import product

import pytest
import torch
import torch.distributed as dist

import shim as amp
from matrix.distributed.oracle import expected
from matrix.distributed.scenario import FIRST_SCALE, Net, Scenario, batch, loss_of, snapshot
from matrix.distributed.subject import Subject, train
from shim.core.loop import restore

STEPS = 4
LEVELS = ("O1", "O2")
WRAPPERS = ("apex", "apex_delayed", "torch", "torch_views")
OPTIMIZERS = ("SGD", "AdamW", "FusedSGD", "FusedAdam")
SWITCHES = [
    *product(WRAPPERS, [None, "no_sync"]),
    *product(["apex"], ["disable", "disable+forward", "disable+backward"]),
    *product(["torch"], ["no_sync+forward", "no_sync+backward"]),
]
TOLERANCE = 1e-2  # of a tensor's norm. Float16 rounding reaches 4e-3 here, and differs between devices.

PLAIN = [
    *(Scenario(level, w, optimizer=o) for level, w, o in product(LEVELS, ["apex", "torch"], OPTIMIZERS)),
    *(Scenario(level, w) for level, w in product(LEVELS, ["apex_delayed", "apex_sum", "apex_fp32", "torch_views"])),
    *(Scenario("O1", w, wrap_first=True) for w in WRAPPERS),
]
ACCUMULATION = [
    *(
        Scenario(level, w, passes=3, quiet=quiet, delay_unscale=delay, side=side)
        for level, (w, quiet), delay, side in product(LEVELS, SWITCHES, [False, True], [None, "first_pass", "one_rank"])
    ),
    *(
        Scenario(level, w, passes=3, quiet=quiet, zero_in_place=True)
        for level, w, quiet in product(LEVELS, ["apex", "torch_views"], [None, "no_sync"])
    ),
    *(
        Scenario(level, w, passes=3, quiet=quiet, delay_unscale=delay)
        for level, w, quiet, delay in product(LEVELS, ["apex_sum", "apex_fp32"], ["disable"], [False, True])
    ),
    *(Scenario(level, "apex_sum", passes=3) for level in LEVELS),
    *(Scenario(level, "apex", passes=3, quiet=quiet) for level, quiet in product(LEVELS, ["no_sync+inside", "toggle"])),
    *(Scenario("O1", w, wrap_first=True, passes=3, quiet="no_sync") for w in WRAPPERS),
    *(Scenario("O2", "torch", optimizer=o, passes=3, quiet="no_sync") for o in OPTIMIZERS[1:]),
]
OVERFLOW = [
    *(Scenario(level, w, overflow=fault) for level, w, fault in product(LEVELS, WRAPPERS, ["loss", "gradient"])),
    *(Scenario("O2", "apex", optimizer=o, overflow="gradient") for o in OPTIMIZERS[1:]),
    *(Scenario("O1", w, wrap_first=True, overflow="gradient") for w in ("apex", "torch")),
    *(
        Scenario(level, w, passes=3, quiet=quiet, delay_unscale=delay, overflow="loss", overflow_at=at)
        for level, (w, quiet), delay, at in product(
            LEVELS, [("apex", "disable"), ("torch", "no_sync"), ("torch_views", "no_sync")], [False, True], [0, 2]
        )
    ),
]


def assert_identical(first, second):
    """Gradients aside, when they overflowed."""
    for a, b in zip(first, second, strict=True):
        keys = a.keys() - {"grads"} if a["skipped"] else a.keys()
        torch.testing.assert_close({k: a[k] for k in keys}, {k: b[k] for k in keys}, rtol=0, atol=0)


def assert_near(wanted, found, what):
    for index, (want, got) in enumerate(zip(wanted, found, strict=True)):
        assert (want is None) == (got is None), f"{what} {index}: expected {want}, got {got}"
        if want is not None:
            assert (got - want).norm() <= TOLERANCE * want.norm(), f"{what} {index}: expected {want}, got {got}"


def check(scenario, cluster, on_ranks):
    first, *others = on_ranks(train, scenario, STEPS)
    for other in others:
        assert_identical(first, other)
    start = snapshot(Net(seed=0, branches=bool(scenario.side)).parameters())
    for step, (want, got) in enumerate(zip(expected(scenario, cluster.size, STEPS), first, strict=True)):
        assert (got["scale"], got["skipped"]) == (want["scale"], want["skipped"]), f"step {step}"
        if want["skipped"]:
            torch.testing.assert_close(got["masters"], first[step - 1]["masters"], rtol=0, atol=0)
        elif scenario.optimizer != "FusedSGD":  # which need not write master gradients
            assert_near(want["grads"], got["grads"], f"step {step}, gradient")
        moves = [[now - then for now, then in zip(run["masters"], start, strict=True)] for run in (want, got)]
        assert_near(*moves, f"step {step}, movement of master")
        for master, weight in zip(got["masters"], got["weights"], strict=True):
            assert master.dtype == torch.float32
            assert torch.equal(master.to(weight.dtype), weight)
    assert first[0]["weights"][0].dtype == {"O1": torch.float32, "O2": torch.float16}[scenario.level]


@pytest.mark.parametrize("scenario", PLAIN, ids=str)
def test_masters_stay_identical(scenario, cluster, on_ranks):
    check(scenario, cluster, on_ranks)


@pytest.mark.parametrize("scenario", ACCUMULATION, ids=str)
def test_accumulation_equals_one_large_batch(scenario, cluster, on_ranks):
    check(scenario, cluster, on_ranks)


@pytest.mark.parametrize("scenario", OVERFLOW, ids=str)
def test_overflow_on_one_rank_skips_on_all(scenario, cluster, on_ranks):
    check(scenario, cluster, on_ranks)


def resumed(device, scenario):
    """Stops halfway. Ranks with new seeds load what rank 0 saved, and go on."""
    subject = Subject(device, scenario)
    history = [subject.step(step) for step in range(STEPS // 2)]
    file = io.BytesIO()
    torch.save([subject.model.state_dict(), subject.optimizer.state_dict(), amp.state_dict()], file)
    contents = [file.getvalue()]
    dist.broadcast_object_list(contents, src=0)
    restore.reset()

    subject = Subject(device, scenario, seed=7)
    states = torch.load(io.BytesIO(contents[0]), weights_only=True)
    for owner, state in zip([subject.model, subject.optimizer, amp], states, strict=True):
        owner.load_state_dict(state)
    return history + [subject.step(step) for step in range(STEPS // 2, STEPS)]


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(level, w, optimizer=o, overflow="loss")
        for level, w, o in product(LEVELS, ["apex", "torch"], OPTIMIZERS)
    ],
    ids=str,
)
def test_resume_is_exact(scenario, on_ranks):
    for unbroken, broken in zip(on_ranks(train, scenario, STEPS), on_ranks(resumed, scenario), strict=True):
        assert_identical(unbroken, broken)


def with_manual_reducer(device, level):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = Net(seed=rank).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    amp.initialize(model, optimizer, opt_level=level, max_loss_scale=FIRST_SCALE, verbosity=0)
    reducer = amp.parallel.Reducer(model)
    for step in range(3):
        x, target = (tensor.to(device) for tensor in batch(step, 0, rank))
        optimizer.zero_grad()
        loss = loss_of(model(x), target) * (1e38 if (step, rank) == (1, ranks - 1) else 1)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
            reducer.reduce()
        optimizer.step()
    return snapshot(amp.master_params(optimizer)), amp.status(optimizer).steps_skipped


@pytest.mark.parametrize("level", LEVELS)
def test_a_manual_reducer_keeps_masters_identical(level, on_ranks):
    results = on_ranks(with_manual_reducer, level)
    torch.testing.assert_close(results, [(results[0][0], 1)] * len(results), rtol=0, atol=0)


def refused(device, scenario):
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        Subject(device, scenario)


@pytest.mark.parametrize("scenario", [Scenario("O2", w, wrap_first=True) for w in ("apex", "torch")], ids=str)
def test_casting_a_wrapped_model_is_refused(scenario, on_ranks):
    on_ranks(refused, scenario)
