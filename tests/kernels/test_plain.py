"""The plain path's work grows with the number of shapes, and not with the number of tensors."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from shim import kernels
from shim.kernels import AdagradSettings, AdamSettings, SgdSettings
from shim.kernels.plain import stacked, traits
from shim.torch_private import foreach

pytestmark = pytest.mark.usefixtures("waits")
ADAM = AdamSettings(0.1, 0.1, 0.01, 1e-8, 0.01, True)
CALLS = {
    "unscale": lambda t: kernels.unscale(t.half, None, t.g, t.factor, t.flag, norms=True),
    "unscale in place": lambda t: kernels.unscale(t.g, None, t.g, t.factor, t.flag),
    "accumulate": lambda t: kernels.unscale(t.half, t.g, t.g, t.factor, t.flag),
    "copy": lambda t: kernels.copy(t.w, t.half),
    "multiply": lambda t: kernels.multiply(t.g, t.factor),
    "norms": lambda t: kernels.squared_norms(t.g, t.flag),
    "count": lambda t: kernels.count(t.steps, t.flag),
    "sgd": lambda t: kernels.sgd(t.g, t.w, t.m, t.half, None, SgdSettings(0.1, 0.9, 0, 0.1, True, False), t.flag),
    "adam": lambda t: kernels.adam(t.g, t.w, t.m, t.v, t.half, t.steps, ADAM, t.flag, t.factor),
    "lamb": lambda t: kernels.lamb(t.g, t.w, t.m, t.v, t.half, t.steps, ADAM, True, t.flag),
    "adagrad": lambda t: kernels.adagrad(t.g, t.w, t.v, t.half, AdagradSettings(0.1, 1e-6, 0, False), t.flag),
}


class Tensors:
    def __init__(self, device, repeats):
        torch.manual_seed(0)
        shapes = [(3,), (2, 5), (), (4, 1, 2, 2)] * repeats
        self.g, self.w, self.m, self.v, half = ([torch.rand(s).to(device) for s in shapes] for _ in range(5))
        self.half = [tensor.half() for tensor in half]
        self.steps = [torch.tensor(1.0 + i, device=device) for i in range(len(shapes))]
        self.factor, self.flag = torch.tensor(0.5, device=device), torch.zeros((), dtype=torch.int32, device=device)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += not function.is_view and "empty" not in str(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("name", CALLS)
def test_more_tensors_take_no_more_operations(device, name):
    counts = []
    for tensors in (Tensors(device, 2), Tensors(device, 9)):
        with kernels.use("plain"), Operations() as operations:
            CALLS[name](tensors)
        counts.append(operations.count)
    assert 0 < counts[0] == counts[1]


@pytest.mark.parametrize("name", CALLS)
def test_each_row_of_a_stack_gets_what_the_extension_gives_it(device, name, monkeypatch):
    monkeypatch.setattr(stacked, "MAX_ELEMENTS", 20)
    found = []
    for choice in ("plain", "extension"):
        tensors = Tensors(device, 5)
        with kernels.use(choice):
            found.append({"sums": CALLS[name](tensors), **vars(tensors)})
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("name", ["count", "sgd", "adam", "lamb", "adagrad"])
def test_a_skipped_call_changes_nothing(device, name):
    tensors, want = Tensors(device, 2), Tensors(device, 2)
    tensors.flag.fill_(1), want.flag.fill_(1)
    with kernels.use("plain"):
        CALLS[name](tensors)
    torch.testing.assert_close(vars(tensors), vars(want), rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "multiply"])
def test_version_counters_stay(device, name):
    tensors = Tensors(device, 2)
    everything = [*tensors.g, *tensors.w, *tensors.half]
    before = [tensor._version for tensor in everything]

    class AsAnotherThreadSees(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            assert [tensor._version for tensor in everything] == before
            return result

    with kernels.use("plain"), AsAnotherThreadSees():
        for _ in range(2):  # the first call decides how later ones write
            CALLS[name](tensors)
    assert [tensor._version for tensor in everything] == before


def test_version_counters_stay_on_a_torch_whose_fused_step_raises_them(device, monkeypatch):
    monkeypatch.setattr(foreach, "fused_sgd_", lambda weights, *_, **__: torch._foreach_add_(weights, 1))
    weight, grad = torch.zeros(2, device=device), torch.ones(2, device=device)
    with kernels.use("plain"):
        for _ in range(2):
            kernels.sgd([grad], [weight], None, None, None, SgdSettings(0.1, 0, 0, 0, False, False))
    assert (weight.tolist(), weight._version) == ([2, 2], 0)


def test_an_overflow_that_unscaling_itself_causes_is_flagged(device):
    tensors = Tensors(device, 1)
    tensors.g[0].fill_(3e38)
    with kernels.use("plain"):
        CALLS["unscale in place"](tensors)
    assert tensors.flag == 1


@pytest.mark.parametrize("name", ["unscale", "copy", "multiply", "norms"])
def test_new_tensors_like_the_last_are_not_read_one_by_one(device, name, monkeypatch):
    want, tensors = Tensors(device, 2), Tensors(device, 2)
    with kernels.use("plain"):
        CALLS[name](want)
        monkeypatch.setattr(traits, "_read", lambda tensors: pytest.fail("The list was read again."))
        CALLS[name](tensors)
    torch.testing.assert_close(vars(tensors), vars(want), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sgd", "adam"])
@pytest.mark.parametrize("column", ["g", "w", "m", "half"])
@pytest.mark.parametrize(
    "change",
    [torch.Tensor.bfloat16, torch.Tensor.double, lambda t: t.t().contiguous().t(), lambda t: t.repeat(1, 2)[:, :5]],
    ids=["bfloat16", "float64", "transposed", "with gaps"],
)
def test_a_tensor_that_changes_between_steps_is_noticed(device, name, column, change):
    found = []
    for choice in ("plain", "extension"):
        tensors = Tensors(device, 2)
        with kernels.use(choice):
            CALLS[name](tensors)
            changed = getattr(tensors, column)[5]
            changed.data = change(changed)
            CALLS[name](tensors)
        found.append(vars(tensors))
    torch.testing.assert_close(*found)


def test_a_tensor_that_shrinks_between_steps_is_refused(device):
    tensors = Tensors(device, 2)
    with kernels.use("plain"):
        CALLS["adam"](tensors)
        tensors.v[5].data, before = tensors.v[5][:1], [weight.clone() for weight in tensors.w]
        with pytest.raises(ValueError, match="must have the same shape"):
            CALLS["adam"](tensors)
    torch.testing.assert_close(tensors.w, before, rtol=0, atol=0)


@pytest.mark.parametrize("name", CALLS)
def test_inference_tensors_take_the_same_way(device, name, monkeypatch):
    want, stacks, run = Tensors(device, 2), [], stacked.run
    monkeypatch.setattr(stacked, "run", lambda call: (stacks.append(torch.is_inference_mode_enabled()), run(call))[1])
    with kernels.use("plain"):
        CALLS[name](want)
        with torch.inference_mode():
            CALLS[name](tensors := Tensors(device, 2))
    assert stacks.count(True) == stacks.count(False)
    torch.testing.assert_close(vars(tensors), vars(want), rtol=0, atol=0)


def test_a_pointwise_convolution_s_gradient_gets_its_weight_s_strides_without_a_copy(device, monkeypatch):
    weight = torch.zeros(4, 3, 1, 1, device=device).to(memory_format=torch.channels_last)
    grad, seen, fused = torch.rand(4, 3, 1, 1, device=device), [], foreach.fused_sgd_
    monkeypatch.setattr(foreach, "fused_sgd_", lambda *lists, **rest: (seen.extend(lists[1]), fused(*lists, **rest)))
    with kernels.use("plain"):
        kernels.sgd([grad], [weight], None, None, None, SgdSettings(1, 0, 0, 0, False, False))
    assert grad.stride() != weight.stride()
    assert [(given.stride(), given.data_ptr()) for given in seen] == [(weight.stride(), grad.data_ptr())]
    torch.testing.assert_close(weight, -grad)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["unscale", "sgd", "adam", "count"])
def test_a_captured_call_reads_its_flag_at_each_replay(name):
    tensors, want, graph = Tensors("cuda", 2), Tensors("cuda", 2), torch.cuda.CUDAGraph()
    with kernels.use("plain"), torch.cuda.graph(graph):
        CALLS[name](tensors)
    for skip in (0, 1, 0):
        tensors.flag.fill_(skip), want.flag.fill_(skip)
        graph.replay()
        CALLS[name](want)
    torch.testing.assert_close(vars(tensors), vars(want))


def test_finite_values_whose_squares_overflow_are_no_overflow(device, backend):
    grads, flag = [torch.full((9,), 3e38, device=device)], torch.zeros((), dtype=torch.int32, device=device)
    kernels.unscale(grads, None, grads, torch.tensor(1.0, device=device), flag)
    assert not flag
    kernels.unscale(grads, None, grads, torch.tensor(0.5, device=device), flag)
    assert flag
