import copy
import functools
import inspect
import operator
import pickle
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.functional import interpolate

import shim as amp
from shim.core import casts
from shim.core.patching import replace_body
from shim.torch_private import RELEASE


def test_a_name_taken_earlier_casts_and_pickles(device, half):
    signature = inspect.signature(interpolate)
    casts.enable([device], torch.float16)
    assert interpolate(half[None], size=2, mode="area").dtype == torch.float32
    assert pickle.loads(pickle.dumps(interpolate)) is F.interpolate
    assert inspect.signature(interpolate) == signature
    casts.disable()
    assert interpolate(half[None], size=2, mode="area").dtype == torch.float16
    assert not hasattr(interpolate, "__wrapped__")


def resample(x):
    return F.local_response_norm(F.interpolate(torch.exp_(F.gelu(x)), scale_factor=2.0), 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
def test_patched_functions_can_be_scripted(on, single):
    casts.register(F, "gelu", "float")
    torch.testing.assert_close(torch.jit.script(resample)(single[None]), resample(single[None]))


def test_a_function_compiles_before_meanwhile_and_afterwards():
    def function(x, power=2):
        return x**power

    compiled = torch.compile(lambda x: function(x), backend="eager", fullgraph=True)
    x = torch.tensor(3.0)
    assert compiled(x) == 9
    with ExitStack() as undo:
        replace_body(undo, function, lambda body: lambda x: -body(x))
        assert compiled(x) == -9
    assert compiled(x[None]) == 9


REPLACED = [
    *("Tensor.cpu", "Tensor.exp_", "Tensor.cov", "Tensor.__iadd__", "Tensor.register_hook"),
    *("exp_", "cov", "tensordot", "spmm", "sigmoid", "linalg.pinv", "sparse.mm", "nn.Module.cpu"),
    *("nn.functional.gelu", "nn.functional.softmax", "nn.functional.interpolate"),
]


@pytest.fixture
def registered():
    for owner, name in ((torch, "sigmoid"), (F, "gelu"), (F, "softmax")):
        casts.register(owner, name, "float")


@pytest.mark.parametrize("name", REPLACED)
def test_replaced_functions_can_be_copied_and_pickled(registered, name):
    find = functools.partial(operator.attrgetter(name), torch)
    earlier = find()
    casts.enable(["cpu"], torch.float16)
    meanwhile, saved = find(), pickle.dumps(find())
    assert pickle.loads(saved) is copy.deepcopy(meanwhile) is meanwhile
    assert pickle.loads(pickle.dumps(earlier)) == earlier == meanwhile
    casts.disable()
    assert b"shim" not in saved
    assert pickle.loads(saved) is pickle.loads(pickle.dumps(meanwhile)) is earlier


class Everything(nn.Module):
    def forward(self, x):
        y = torch.exp_(x * 0.5).cpu()
        y += torch.inner(x, x) + torch.linalg.pinv(x) + torch.tensordot(x, x, 1) + x.matrix_power(2)
        y *= torch.einsum("ij,jk->ik", x, x).log_() + torch.linalg.multi_dot([x, x, x])
        return F.interpolate(F.softmax(F.gelu(torch.sigmoid(y)), 0)[None], scale_factor=2.0)


TOOLS = {
    "script": lambda module, x: torch.jit.script(module),
    "trace": torch.jit.trace,
    "fx": lambda module, x: pickle.loads(pickle.dumps(torch.fx.symbolic_trace(module))),
    "compile": lambda module, x: torch.compile(module, backend="aot_eager", fullgraph=True),
    "export": lambda module, x: torch.export.export(module, (x,)).module(),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
@pytest.mark.parametrize("tool", TOOLS)
def test_other_models_can_be_recorded_meanwhile_and_afterwards(registered, device, single, tool):
    if tool == "export" and RELEASE < (2, 6):
        pytest.skip("torch itself can't export a write to the result of `cpu()`")
    module = Everything()
    want = module(single.cpu())
    casts.enable([device], torch.float16)
    recorded = TOOLS[tool](module, single.cpu())
    torch.testing.assert_close(recorded(single.cpu()), want)
    casts.disable()
    torch.testing.assert_close(recorded(single.cpu()), want)
    torch.testing.assert_close(TOOLS[tool](module, single.cpu())(single.cpu()), want)


def test_a_tensor_subclass_knows_a_replaced_method(on):
    lazy = nn.LazyLinear(2).cpu()  # its parameters allow only a list of methods
    assert lazy.weight.cpu().is_cpu
    assert lazy(torch.ones(1, 3)).shape == (1, 2)


@amp.float_function
def doubled(x: torch.Tensor) -> torch.Tensor:
    return torch.add(x, x) * F.relu(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
def test_a_decorated_function_can_be_scripted(on, single):
    assert torch.equal(torch.jit.script(doubled)(single), doubled(single))


class Products(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return torch.full((2, 2), 301.0) @ torch.full((2, 2), 301.0), torch.zeros(1).half().exp_()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_loaders_workers_cast_nothing():
    casts.enable(["cpu"], torch.float16)
    ((product, one),) = torch.utils.data.DataLoader(Products(), None, num_workers=1, multiprocessing_context="fork")
    assert torch.equal(product, torch.full((2, 2), 2 * 301.0**2))
    assert one == 1
    assert (product @ product).dtype == torch.float16


def test_a_bfloat16_result_reaches_numpy(device):
    casts.enable([device], torch.bfloat16)
    ones = torch.ones(2, 2, device=device)
    assert (ones @ ones).cpu().numpy().tolist() == [[2, 2], [2, 2]]
