import sys
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shim as amp
from shim.core import casts, patching, replacing
from shim.torch_private import autocast as private


def picture_of_torch(device):
    """Every callable of torch's modules and classes, the dispatcher's rules, and autocast's state."""
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    classes = [item for module in modules for item in list(vars(module).values()) if type(item) in (type, type(Tensor))]
    callables = {
        (id(owner), name): (
            id(item),
            *(id(getattr(item, part)) for part in ("__code__", "__kwdefaults__") if is_python),
        )
        for owner in {id(owner): owner for owner in (*modules, *classes, private.FUNCTION_NODE)}.values()
        for name, item in list(vars(owner).items())
        if (is_python := type(item) is type(picture_of_torch)) or (callable(item) and type(item).__name__ != "type")
        if "_ops" not in getattr(owner, "__name__", "") and not type(item).__name__.startswith("Op")
    }
    ops = [op for name in ("std", "lstm", "addmm_", "cat", "addcmul", "einsum") for op in private.operators(name)]
    return (
        callables,
        [torch._C._dispatch_dump(op.name()) for op in ops],
        set(torch.jit._builtins._get_builtin_table()),
        (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device), torch.is_autocast_cache_enabled()),
    )


@pytest.mark.parametrize("end", [patching.undo_all, casts.disable])
def test_after_undoing_torch_is_as_it_was(device, end):
    casts.enable([device], torch.bfloat16)  # torch makes its operators' objects when they are first asked for
    casts.disable()
    before = picture_of_torch(device)
    casts.register(F, "interpolate", "half")
    casts.register(Tensor, "exp_", "keep")
    casts.enable([device], torch.float16)
    during = picture_of_torch(device)
    casts.enable([device], torch.float16)
    assert picture_of_torch(device) == during
    casts.enable([device], torch.bfloat16, allow_banned=True)  # takes a layer from under the one on `exp_`
    casts.register(Tensor, "sigmoid", "float")
    assert all(now != then for now, then in zip(picture_of_torch(device), before, strict=True))
    end()
    end()
    assert not casts.active()
    assert picture_of_torch(device) == before
    assert not replacing._layers


def test_a_row_is_applied_once_and_a_failed_one_leaves_nothing(monkeypatch):
    monkeypatch.setattr(patching, "table", [])
    log = []

    @patching.row("`thing`", when="always", why="Because.")
    def patch(undo, fail=False):
        log.append("applied")
        undo.callback(log.append, "undone")
        if fail:
            raise KeyError

    with pytest.raises(KeyError):
        patch.apply(True)
    assert not patch.is_applied
    for action in (patch.apply, patch.apply, patch.undo, patch.undo):
        action()
    assert log == ["applied", "undone"] * 2
    assert patching.as_markdown().splitlines()[2:] == ["| `thing` | always | Because. |"]


@pytest.mark.parametrize(("owner", "name"), [(Tensor, "exp_"), (torch, "sigmoid"), (F, "softsign")])
def test_a_later_patch_by_another_library_stays(device, half, owner, name):
    original, inherited = getattr(owner, name), name not in vars(owner)
    amp.register_float_function(owner, name)
    casts.enable([device], torch.float16)
    ours = getattr(owner, name)

    def theirs(x):
        return ours(x)

    setattr(owner, name, theirs)
    try:
        amp.register_half_function(owner, name)
        amp.register_float_function(torch, "tanh")
        casts.enable([device], torch.bfloat16, allow_banned=True)
        assert getattr(owner, name) is theirs
        assert theirs(half.float()).dtype == torch.bfloat16
        patching.undo_all()
        assert getattr(owner, name) is theirs
        casts.disable()
        with torch.autocast(device, torch.float16):
            assert torch.equal(theirs(half.clone()), original(half.clone()))
    finally:
        delattr(owner, name) if inherited else setattr(owner, name, original)
        replacing._layers.clear()


def test_layers_can_be_taken_back_in_any_order():
    class Greeter(nn.Module):
        def greet(self):
            return "hello"

    own, lower, upper = Greeter.greet, ExitStack(), ExitStack()
    patching.replace(lower, Greeter, "greet", lambda greet: lambda self: greet(self) + " there")
    patching.replace(upper, Greeter, "greet", lambda greet: lambda self: greet(self) + "!")
    assert Greeter().greet() == "hello there!"
    lower.close()
    assert Greeter().greet() == "hello!"
    upper.close()
    assert Greeter.greet is own
