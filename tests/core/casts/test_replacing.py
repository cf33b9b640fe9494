import inspect
import pickle
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch.nn.functional import interpolate

from shim.core import casts
from shim.core.replacing import replace_body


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
