import copy
import functools
import gc
import inspect
import io
import pickle
import types
import weakref
from collections import namedtuple

import pytest
import torch
from torch import nn

import shim as amp

LEVELS = ["O0", "O1", "O2", "O4"]
Result = namedtuple("Result", "y ids")

pytestmark = pytest.mark.filterwarnings(  # torch's notices about its own internals
    "ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning", "ignore:.*LeafSpec.*:FutureWarning"
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x: torch.Tensor, gain: float = 1.0) -> torch.Tensor:
        return self.linear(x) * gain


def prepared(level, device, model=None, **options):
    torch.manual_seed(0)
    model = Net() if model is None else model
    return amp.initialize(model.to(device), opt_level=level, verbosity=0, **options)


@pytest.fixture
def x(device):
    return torch.linspace(-1, 1, 12, device=device).view(3, 4)


def test_inputs_and_outputs_are_cast(device, x):
    class Echo(nn.Linear):
        def forward(self, batch, *, self_mask=None):
            assert (batch.y.dtype, self_mask.dtype) == (torch.float16, torch.float16)
            return {"result": batch}

    model = prepared("O2", device, Echo(1, 1))
    ids = torch.tensor([50257], device=device)
    for call in (model, model.forward):
        result = call(Result(x, ids), self_mask=x)["result"]
        assert (type(result), result.y.dtype) == (Result, torch.float32)
        assert result.ids is ids


@pytest.mark.parametrize(
    ("level", "options", "dtype"),
    [
        ("O1", {}, torch.float16),
        ("O1", {"cast_model_outputs": torch.float32}, torch.float32),
        ("O2", {"cast_model_outputs": torch.float16}, torch.float16),
        ("O2", {"patch_torch_functions": True}, torch.float32),
        ("O3", {"cast_model_type": False}, torch.float32),
    ],
)
def test_output_dtype(level, options, dtype, device, x):
    assert prepared(level, device, **options)(x).dtype == dtype


@pytest.mark.parametrize("level", LEVELS)
def test_class_and_signature_are_kept(level):
    model = prepared(level, "cpu")
    assert type(model) is Net
    assert inspect.signature(model.forward) == inspect.signature(Net().forward)
    assert inspect.getfullargspec(model.forward) == inspect.getfullargspec(Net().forward)
    assert (model.forward.__name__, model.forward.__self__) == ("forward", model)


def through_torch_save(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replicate(model):
    """As `torch.nn.parallel.replicate` does, which needs a GPU."""
    replica = model._replicate_for_data_parallel()
    replica.linear = copy.deepcopy(model.linear)
    return replica


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "torch.save": through_torch_save,
    "replica": replicate,
    "replica of a copy": lambda model: replicate(copy.deepcopy(model)),
    "as a part": lambda model: copy.deepcopy(nn.Sequential(model))[0],
}


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("how", COPIES)
def test_a_copy_runs_its_own_weights(how, level, device, x):
    model = prepared(level, device)
    want = model(x)
    twin = COPIES[how](model)
    with torch.no_grad():
        twin.linear.weight.neg_()
        twin.linear.bias.neg_()
    torch.testing.assert_close(model(x), want, rtol=0, atol=0)
    del model
    torch.testing.assert_close([twin(x), twin.forward(x)], [-want, -want], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize("wrap_first", [False, True])
def test_data_parallel_replicas(level, wrap_first):
    parallel = functools.partial(nn.DataParallel, device_ids=[0])
    model = prepared(level, "cuda", parallel(Net())) if wrap_first else parallel(prepared(level, "cuda"))
    x = torch.ones(3, 4, device="cuda")
    replicas = model.replicate(model.module, [0])
    (got,) = model.parallel_apply(replicas, [(x,)], [{}])
    assert replicas[0].forward.__self__ is replicas[0]
    torch.testing.assert_close(got, model(x), rtol=0, atol=0)


def test_an_instances_own_forward_is_wrapped_and_copied(device, x):
    model = Net()
    model.forward = types.MethodType(lambda self, x: 2 * self.linear(x), model)
    prepared("O2", device, model)
    for twin in (copy.deepcopy(model), replicate(model)):
        torch.testing.assert_close(twin(x), 2 * model.linear(x.half()).float())
        nn.init.zeros_(twin.linear.weight)
        nn.init.zeros_(twin.linear.bias)
        assert not twin(x).any()


@pytest.mark.parametrize("level", LEVELS)
def test_a_model_is_freed_without_the_collector(level, device, x):
    model = prepared(level, device)
    model(x)
    gc.disable()
    try:
        refs = [weakref.ref(model), weakref.ref(model.linear.weight)]
        del model
        assert [ref() for ref in refs] == [None, None]
    finally:
        gc.enable()


def test_forward_outlives_the_last_name_for_its_model(device, x):
    model = prepared("O2", device)
    assert torch.equal(copy.deepcopy(model).forward(x), model(x))


def test_initializing_again_adds_no_call_depth():
    class Depth(nn.Linear):
        def forward(self):
            return len(inspect.stack(0))

    model = prepared("O2", "cpu", Depth(1, 1))
    depth = model()
    for _ in range(200):
        prepared("O2", "cpu", model)
    assert model() == depth
    assert len(model._state_dict_hooks) == 1


def test_an_exception_in_forward_restores_the_casts(device, x):
    models = [prepared(level, device) for level in ("O2", "O1")]
    for model in models:
        with pytest.raises(RuntimeError, match="shapes"):
            model(x.t())
        assert (x @ x.t()).dtype == torch.float16
        assert not torch.is_autocast_cache_enabled()


class Mixed(Net):
    """Uses a built-in rule, an added rule, a patched function and the user's own switches."""

    def forward(self, x):
        y = self.linear(x)
        y += x
        z = nn.functional.interpolate(y[None], size=4, mode="area")[0] + self.linear(x).std()
        with amp.disable_casts():
            z = z + (x @ x.t()).mean()
        return Result(halved(z), {"same": y})


@amp.half_function
def halved(x):
    return x / 2


CONVERTERS = {
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True),
    "compile a caller": lambda model, x: torch.compile(lambda x: model(x), backend="aot_eager", fullgraph=True),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
}


@pytest.fixture
def fresh_compiler():
    yield
    torch.compiler.reset()


def assert_same_function(converted, model, x):
    results = []
    for call in (converted, model):
        given = x.clone().requires_grad_()
        output = call(given)
        y = output[0] if isinstance(output, tuple) else output
        results.append((y, torch.autograd.grad(y.float().square().sum(), given)))
    torch.testing.assert_close(*results, rtol=4e-3, atol=4e-3)


@pytest.mark.parametrize("levels", [["O1"], ["O2"], ["O2", "O1"]], ids="+".join)
@pytest.mark.parametrize("how", CONVERTERS)
@pytest.mark.needs_torch(2, 8)
def test_compile_and_export(how, levels, device, x, fresh_compiler):
    model, *_ = [prepared(level, device, Mixed()) for level in levels]
    assert_same_function(CONVERTERS[how](model, x), model, x)


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")  # read by the compiler
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_compile_with_a_graph_break(level, device, x, fresh_compiler):
    class Broken(Net):
        def forward(self, x):
            y = self.linear(x)
            torch._dynamo.graph_break()
            return self.linear(y) + y.std()

    model = prepared(level, device, Broken())
    prepared("O1", device)
    assert_same_function(torch.compile(model, backend="aot_eager"), model, x)
    assert (x @ x.t()).dtype == torch.float16


@pytest.mark.needs_torch(2, 8)
def test_a_compiled_model_follows_disable_casts(device, x, fresh_compiler):
    compiled = torch.compile(prepared("O1", device), backend="aot_eager", fullgraph=True)
    assert compiled(x).dtype == torch.float16
    with amp.disable_casts():
        assert compiled(x).dtype == torch.float32


@pytest.mark.needs_torch(2, 8)
def test_a_compiled_backward_is_not_cast(device, x, fresh_compiler):
    def protected(x):
        with amp.disable_casts():
            return (x @ x.t()).square().sum()

    prepared("O1", device)
    x.requires_grad_()
    compiled = torch.compile(protected, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(protected(x), x))


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_model_compiled_first(level, device, x, fresh_compiler):
    inner = Net()
    model = prepared(level, device, torch.compile(inner, backend="aot_eager"))
    assert_same_function(model, inner, x)


@pytest.mark.parametrize("level", LEVELS)
def test_trace(level, device, x):
    model = prepared(level, device)
    assert_same_function(torch.jit.trace(model, x), model, -x)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_scripted_model(level, device, x):
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))
    scripted = prepared(level, device, torch.jit.script(copy.deepcopy(plain)))
    prepared(level, device, plain)
    assert [p.dtype for p in scripted.parameters()] == [p.dtype for p in plain.parameters()]
    assert {value.dtype for value in scripted.state_dict().values()} == {torch.float32, torch.int64}
    torch.testing.assert_close(scripted(x), plain(x), rtol=4e-3, atol=4e-3)
    replica = scripted._replicate_for_data_parallel()
    assert replica.forward.__wrapped__ is not scripted.forward.__wrapped__


def test_scripting_afterwards_is_refused_with_the_remedy():
    with pytest.raises(RuntimeError, match="Script the model first"):
        torch.jit.script(prepared("O2", "cpu"))
