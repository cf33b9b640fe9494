import operator
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shim as amp
from shim.core import casts
from shim.core.casts.patches import NOT_IN_PLACE, _into_threads
from shim.torch_private.autocast import THREAD_ENTRY

ARGUMENTS = {"pow": (2,), "cumsum": (0,), "cumprod": (0,), "renorm": (2, 0, 1.0)}


@pytest.mark.parametrize("name", NOT_IN_PLACE)
def test_float_operations_refuse_half_in_place(on, half, single, name):
    before, extra = half.clone(), ARGUMENTS.get(name, ())
    for form in (getattr(home, f"{name}_") for home in (torch.Tensor, torch) if hasattr(home, f"{name}_")):
        with pytest.raises(NotImplementedError, match=f"Use {name} without the underscore"):
            form(half, *extra)
        assert torch.equal(half, before)
        assert torch.equal(form(single.clone(), *extra), getattr(single, name)(*extra))
        with casts.suspended():
            assert form(half.clone(), *extra).dtype == torch.float16


def test_allow_banned_lets_in_place_forms_run(device, half):
    casts.enable([device], torch.float16, allow_banned=True)
    torch.testing.assert_close(half.clone().exp_(), half.exp().half())


def test_torchs_own_use_of_in_place_forms_is_not_refused(on, half):
    torch.testing.assert_close(half.logsumexp(0).float(), half.float().logsumexp(0), rtol=2e-3, atol=0)


@pytest.mark.parametrize("op", [operator.iadd, operator.isub, operator.imul, operator.itruediv, operator.ipow])
def test_augmented_assignment_promotes_and_still_writes_through(on, half, single, op):
    want = op(half.float(), single)
    result = op(half, single)
    assert result.dtype == torch.float32
    assert torch.equal(result, want)
    assert torch.equal(half, want.half())
    assert op(single, half) is single


def test_augmented_assignment_that_needs_no_promotion_stays_in_place(on, half, single):
    assert operator.iadd(half, half) is half
    assert operator.imul(half, 2) is half
    weight = nn.Parameter(half)
    with torch.no_grad():
        assert operator.isub(weight, single) is weight
    want = (half.float() + single).half()
    half[torch.arange(4)] += single
    assert torch.equal(half, want)


@pytest.mark.gpu
def test_cpu_gives_float32_but_a_moved_model_stays_half():
    casts.enable(["cuda"], torch.float16)
    x = torch.ones(2, device="cuda", dtype=torch.float16)
    assert x.cpu().dtype == torch.float32
    assert x.long().cpu().dtype == torch.int64
    assert nn.Linear(2, 2).cuda().half().cpu().weight.dtype == torch.float16
    with casts.suspended():
        assert x.cpu().dtype == torch.float16


@pytest.mark.parametrize("entry", ["backward", "grad"])
def test_torchs_backward_formulas_are_not_cast(device, single, entry):
    def gradient():
        a = single.clone().requires_grad_()
        with casts.suspended():
            loss = (a @ single).square().sum()
        if entry == "grad":
            return torch.autograd.grad(loss, a)[0]
        loss.backward()
        return a.grad

    want = gradient()
    casts.enable([device], torch.float16)
    assert torch.equal(gradient(), want)
    assert (single @ single).dtype == torch.float16


def test_a_custom_backward_casts_as_its_forward_did(on, single):
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append((single @ single).dtype)
            return grad

    x = Probe.apply(single.clone().requires_grad_())
    with casts.suspended():
        x = Probe.apply(x)
    x.sum().backward()
    assert seen == [torch.float32, torch.float16]


def test_a_failed_backward_leaves_the_casts_on(on, single):
    with pytest.raises(RuntimeError, match="does not require grad"):
        single.sum().backward()
    assert (single @ single).dtype == torch.float16


class Recompute(torch.autograd.Function):
    @staticmethod
    def forward(ctx, block, x):
        ctx.block = block
        ctx.save_for_backward(x)
        return block(x)

    @staticmethod
    def backward(ctx, grad):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.block(x).backward(grad)
        return None, x.grad


def directly(block, x):
    return block(x)


CHECKPOINTS = {
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "non-reentrant": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "hand-written": Recompute.apply,
}


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(4, 4)
        self.block = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Softmax(-1), nn.Linear(4, 4))

    def forward(self, x, run):
        return run(self.block, self.first(x))


@pytest.mark.parametrize("other", [None, "O1", "O4"])
@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O4"])
@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_checkpointing_changes_no_gradient(kind, level, other, device, single):
    model = amp.initialize(Checkpointed().to(device), opt_level=level, verbosity=0)
    if other:
        amp.initialize(nn.Linear(1, 1).to(device), opt_level=other, verbosity=0)

    def gradients(inner, outer):
        model.zero_grad()
        outer(lambda x: model(x, inner), single.clone().requires_grad_()).float().square().sum().backward()
        return [p.grad for p in model.parameters()]

    want = gradients(directly, directly)
    torch.testing.assert_close(gradients(CHECKPOINTS[kind], directly), want, rtol=0, atol=0)
    torch.testing.assert_close(gradients(directly, CHECKPOINTS[kind]), want, rtol=0, atol=0)


def test_the_callers_setting_is_carried_into_threads(device, single):
    def threaded(modules, inputs):
        with ThreadPoolExecutor(1) as pool:
            return [pool.submit(module, *args).result().dtype for module, args in zip(modules, inputs, strict=True)]

    model = amp.initialize(nn.Linear(4, 4).to(device), opt_level="O4", verbosity=0)
    work = [model, nn.Linear(4, 4).to(device)], [(single,)] * 2
    assert _into_threads(threaded)(*work) == [torch.bfloat16] * 2
    with amp.disable_casts():
        assert _into_threads(threaded)(*work) == [torch.float32] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("level", "half"), [("O1", torch.float16), ("O4", torch.bfloat16)])
def test_data_parallel_threads_cast_as_their_caller(level, half):
    prepared = amp.initialize(nn.Linear(2, 2).cuda(), opt_level=level, verbosity=0)
    x = torch.ones(4, 2, device="cuda")
    for model in (prepared, nn.Linear(2, 2).cuda()):
        parallel = nn.DataParallel(model, device_ids=[0])
        parallel.device_ids = [0, 0]  # two threads on one card
        assert [y.dtype for y in parallel.parallel_apply([model, model], [(x,), (x,)], [{}, {}])] == [half] * 2
        with amp.disable_casts():
            assert parallel.parallel_apply([model, model], [(x,), (x,)], [{}, {}])[1].dtype == torch.float32


def test_data_parallel_is_given_modules_that_carry_the_setting(monkeypatch, device, single):
    def threaded(modules, inputs, *rest):
        with ThreadPoolExecutor(1) as pool:
            return [pool.submit(modules[0], *inputs[0]).result().dtype]

    monkeypatch.setattr(*THREAD_ENTRY, threaded)
    layer, parallel = nn.Linear(4, 4).to(device), nn.DataParallel(nn.ReLU(), device_ids=[0])
    casts.enable([device], torch.bfloat16)
    assert parallel.parallel_apply([layer], [(single,)], [{}]) == [torch.bfloat16]
    casts.disable()  # ahead of monkeypatch, which must be the last to restore the entry
