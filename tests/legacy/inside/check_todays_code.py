"""Code that works today works the same, and code that never worked still fails."""

import copy
import inspect
import pickle
import random
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import shim as amp

WRAPPED = (open, random.sample, np.array, np.stack, torch.argmax, torch.load, torch.stft, torch.Tensor.view)


@pytest.mark.parametrize("function", WRAPPED)
def test_a_wrapped_function_pickles_as_itself(function):
    assert hasattr(function, "__wrapped__")
    assert pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function


def test_a_wrapped_builtin_is_no_method_and_keeps_its_signature():
    holder = type("Holder", (), {"array": np.array, "argmax": torch.argmax})()
    assert holder.array([1]).tolist() == [1]
    assert holder.argmax(torch.arange(3)) == 2
    assert list(inspect.signature(np.stack).parameters)[:2] == ["arrays", "axis"]


def test_subclasses_find_wrapped_functions_in_their_tables():
    table = {torch.argmax: "function", torch.Tensor.view: "method", np.stack: "numpy"}

    class Tensor(torch.Tensor):
        __torch_function__ = classmethod(lambda cls, function, *rest: table[function])

    class Array:
        def __array_function__(self, function, *rest):
            return table[function]

    tensor = torch.ones(1).as_subclass(Tensor)
    assert [torch.argmax(tensor), tensor.view(1), np.stack([Array()])] == ["function", "method", "numpy"]


def network(x):
    y = x.view(-1).clone()
    y[0] = 1.0
    y /= 2
    y -= torch.sub(y, y).sub(torch.topk(y * 0, 1)[0])
    y = torch.masked_fill(y, y > 0.6, 2.0).masked_fill(y < 0, 1.0) - (1 - y) + torch.linspace(0, 3, 4)
    return y + torch.argmax(y) + torch.fft.fft(y * 0).real + F.binary_cross_entropy(y * 0, y * 0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "compiler", [torch.jit.script, lambda function: torch.compile(function, backend="eager", fullgraph=True)]
)
def test_compilers_see_through_the_wrappers(compiler):
    assert compiler(network)(torch.tensor([[0.0, 1.0], [2.0, -2.0]])).tolist() == [2.0, 3.0, 6.0, 4.0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_color_jitter_still_unpacks_pickles_and_compiles():
    jitter = pytest.importorskip("torchvision.transforms").ColorJitter((0.5, 0.5))
    assert pickle.loads(pickle.dumps(jitter.get_params((0.5, 0.5), None, None, None)))[1:] == (0.5, None, None, None)
    assert torch.jit.script(jitter)(torch.ones(3, 1, 1)).flatten().tolist() == [0.5] * 3


def test_results_are_todays_unless_an_old_torch_is_named():
    layer = torch.nn.Linear(1, 1)
    layer(torch.ones(1)).backward()
    layer.zero_grad()
    assert layer.bias.grad is None
    assert (torch.full((1,), 7) / 2).item() == 3.5
    assert torch.full((1,), 7).dtype is torch.int64
    assert (~torch.ones(1, dtype=torch.uint8)).item() == 254


def test_a_warning_names_the_scripts_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.has_cuda == torch.backends.cuda.is_built()
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: x.t().view(-1), RuntimeError, "view size"),
        (lambda x: (x > 0).t().view(-1), RuntimeError, "view size"),
        (lambda x: x.t().clone()[::2].view(-1), RuntimeError, "view size"),
        (lambda x: x.view(5), RuntimeError, "invalid for input"),
        (lambda x: x.masked_fill(x.long(), 0), RuntimeError, "boolean"),
        (lambda x: x - "a", TypeError, "unsupported operand"),
        (lambda x: F.binary_cross_entropy(x, x.t()), ValueError, "target size"),
        (lambda x: torch.nn.Conv2d(1, 1, 1, padding_mode="mirror"), ValueError, "padding_mode"),
        (lambda x: torch.optim.lr_scheduler.StepLR(None, 1, loud=True), TypeError, "loud"),
        (lambda x: np.array([[1], [1, 2]], float), ValueError, "inhomogeneous"),
        (lambda x: np.no_such_name, AttributeError, "no_such_name"),
        (lambda x: torch.no_such_name, AttributeError, "no_such_name"),
    ],
)
def test_a_call_that_never_worked_still_fails(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(2, 3))


@pytest.mark.parametrize(
    "alias",
    [
        lambda x: x.data,
        lambda x: x.detach(),
        lambda x: x.detach()[:2],
        lambda x: torch.nn.Parameter(x, requires_grad=False).data,
        lambda x: torch.from_numpy(x.numpy()),
        lambda x: torch.from_dlpack(x),
    ],
)
@pytest.mark.parametrize(("dtype", "message"), [(torch.float32, "view size"), (torch.bool, "Inplace update")])
def test_a_write_that_could_not_reach_shared_memory_is_refused(alias, dtype, message):
    x = torch.ones(2, 3, dtype=dtype).t().clone()
    with pytest.raises(RuntimeError, match=message):
        alias(x).view(-1).zero_()
    assert x.all()


def test_a_view_does_not_cut_a_tensor_off_from_its_earlier_views():
    x = torch.ones(2, 3).t().clone()
    row = x[0]
    with pytest.raises(RuntimeError, match="view size"):
        x.view(-1)
    x.zero_()
    assert row.tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_old_forms_train_under_amp(device, level):
    model = torch.nn.Linear(2, 2, bias=False).to(device)
    torch.nn.init.ones_(model.weight)
    optimizer = torch.optim.Adam(model.parameters(), 0.5, betas=(0, 0.9))
    model, optimizer = amp.initialize(model, optimizer, opt_level=level, loss_scale=8.0, verbosity=0)
    mask = torch.tensor([0, 1], dtype=torch.uint8, device=device)
    output = model(torch.ones(2, device=device)).masked_fill(~mask, 0)
    output[1 - mask] = 0
    with amp.scale_loss(output.sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    assert model.weight.flatten().tolist() == pytest.approx([1, 1, 0.5, 0.5])
