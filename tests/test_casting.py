import inspect
import pickle
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shim as amp
from shim.core import casts

H, S, D = torch.float16, torch.float32, torch.float64


def dtypes(first, rest=()):
    """The dtypes of the arguments."""
    return [tensor.dtype for tensor in (first, *rest)]


def start(device, level="O1"):
    amp.initialize(nn.Linear(1, 1).to(device), opt_level=level, verbosity=0)


def tensors(device, *kinds):
    return [torch.ones(2, 2, device=device, dtype=kind) for kind in kinds]


@pytest.mark.parametrize(
    ("kind", "given", "want"),
    [
        ("half", [S, H, D, torch.int64], [H, H, D, torch.int64]),
        ("float", [S, H, D, torch.int64], [S, S, D, torch.int64]),
        ("promote", [H, S, D], [S, S, D]),
        ("promote", [H, H, torch.int64], [H, H, torch.int64]),
        ("promote", [H, torch.bfloat16], [S, S]),
    ],
)
def test_decorators_and_registrations_cast_only_while_the_casts_are_on(kind, given, want, device):
    decorated = getattr(amp, f"{kind}_function")(dtypes)
    module = types.SimpleNamespace(dtypes=dtypes)
    getattr(amp, f"register_{kind}_function")(module, "dtypes")
    first, *rest = tensors(device, *given)
    assert decorated(first, rest=rest) == module.dtypes(first, rest) == given
    start(device)
    assert decorated(first, rest=rest) == module.dtypes(first, rest) == want
    with amp.disable_casts():
        assert decorated(first, rest=rest) == module.dtypes(first, rest) == given
    casts.disable()
    assert module.dtypes is dtypes
    assert (decorated.__doc__, inspect.signature(decorated)) == (dtypes.__doc__, inspect.signature(dtypes))


def test_half_means_bfloat16_at_o4(device):
    start(device, "O4")
    assert amp.half_function(dtypes)(*tensors(device, S)) == [torch.bfloat16]


def test_operations_inside_a_decorated_function_keep_their_rules(device):
    start(device)
    assert amp.float_function(lambda x: x @ x)(*tensors(device, S)).dtype == H


def test_a_registration_overrides_the_built_in_rule(device):
    single, half = tensors(device, S, H)
    amp.register_half_function(F, "softmax")
    amp.register_float_function(torch, "sigmoid")
    start(device)
    amp.register_float_function(F, "linear")
    amp.register_promote_function(torch.Tensor, "mm")
    assert nn.Softmax(0)(single).dtype == H
    assert nn.Linear(2, 2).to(device)(half).dtype == S
    assert (half.mm(single).dtype, half.mm(half).dtype) == (S, H)
    assert F.binary_cross_entropy(torch.sigmoid(half), half).dtype == S
    amp.register_float_function(F, "softmax")
    assert nn.Softmax(0)(half).dtype == S


def test_out_is_written_not_cast(device):
    half, out = tensors(device, H, H)
    start(device)
    assert amp.float_function(torch.add)(half, half, out=out) is out
    assert torch.equal(out, 2 * half)


def test_every_kind_of_method_can_be_registered(device):
    class Base:
        def plain(self, x):
            return x.dtype

        static = staticmethod(lambda x: x.dtype)

    class Derived(Base):
        pass

    class Identity(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())

    start(device)
    for owner, name in ((Derived, "plain"), (Base, "static"), (Identity, "apply")):
        amp.register_half_function(owner, name)
    (x,) = tensors(device, S)
    assert [Derived().plain(x), Base().plain(x), Base().static(x), Identity.apply(x).dtype] == [H, S, H, H]
    casts.disable()
    assert "plain" not in vars(Derived)
    assert Base().static(x) == S


def test_bad_registrations_are_refused():
    with pytest.raises(ValueError, match="No function named 'sofmax'"):
        amp.register_half_function(F, "sofmax")
    with pytest.raises(ValueError, match=r"cannot be replaced.*amp\.float_function"):
        amp.register_float_function(dict, "get")
    with pytest.raises(ValueError, match="decorates a function, and got 3"):
        amp.half_function(3)


def test_disable_casts_is_valid_before_initialize_and_as_a_decorator(device):
    @amp.disable_casts()
    def square(x):
        return x @ x

    (x,) = tensors(device, S)
    assert square(x).dtype == S
    start(device)
    assert [square(x).dtype, square(x).dtype, (x @ x).dtype] == [S, S, H]


def test_a_decorated_function_writes_to_the_callers_own_objects(device):
    class Bank:
        def __init__(self):
            self.rows, self.count = tensors(device, S)[0], 0

        def to(self, target):
            return self

        @amp.half_function
        def push(self, row, log):
            self.count += 1
            log["dtype"] = row.dtype

    start(device)
    bank, (row,) = Bank(), tensors(device, S)
    log = {"row": row}
    bank.push(row, log=log)
    assert (bank.count, log["dtype"]) == (1, H)


def test_operations_inside_a_registered_method_keep_their_rules(device):
    class Exp(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.exp())

    start(device)
    layer, (x,) = nn.Linear(2, 2).to(device), tensors(device, S)
    for owner, name in ((nn.Bilinear, "forward"), (layer, "forward"), (Exp, "apply")):
        amp.register_half_function(owner, name)
    assert (layer(x).dtype, nn.Bilinear(2, 2, 2).to(device)(x, x).dtype) == (H, S)
    torch.testing.assert_close(Exp.apply(12 * x), (12 * x).exp())


def test_a_model_that_holds_a_registered_function_can_be_pickled(device):
    amp.register_float_function(F, "gelu")
    start(device)
    layer = pickle.loads(pickle.dumps(nn.TransformerEncoderLayer(4, 2, activation="gelu")))
    assert layer.activation(*tensors(device, H)).dtype == S
