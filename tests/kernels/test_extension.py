"""Nothing that Python can pass may crash the extension, or make it write outside a tensor."""

import contextlib

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from shim import kernels
from shim.kernels import backend as chosen
from shim.kernels.plain import RULES
from shim.torch_private import tensors as private
from shim.torch_private import versions

SHAPE_OF = {  # lists, settings
    "unscale": (3, 0),
    "axpby": (3, 4),
    "copy": (2, 0),
    "multiply": (1, 0),
    "squared_norms": (1, 0),
    "count": (1, 0),
    "sgd": (5, 6),
    "adam": (6, 9),
    "early_adam": (6, 9),
    "lamb_moments": (5, 9),
    "lamb_weights": (5, 9),
    "novograd": (5, 9),
    "adagrad": (4, 4),
}
GUARD = 12345.0


class Wrapper(torch.Tensor):
    """Has a shape and an offset, but no memory."""

    @staticmethod
    def __new__(cls, device):
        return cls._make_wrapper_subclass(cls, (6,), strides=(1,), storage_offset=64, device=device)

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def freed(device):
    tensor = torch.ones(6, device=device)
    tensor.untyped_storage().resize_(0)
    return tensor


def fake(device):
    return FakeTensorMode().from_tensor(torch.ones(70, device=device)[64:])


#: Each takes 12 floats with guards on both sides.
VALUES = {
    "good": lambda room: room[:6],
    "unaligned": lambda room: room[1:7],
    "one": lambda room: room[:1],
    "longer": lambda room: room,
    "empty": lambda room: room[:0],
    "matrix": lambda room: room[:6].view(2, 3),
    "transposed": lambda room: room[:6].view(3, 2).T,
    "strided": lambda room: room[::2],
    "expanded": lambda room: room[:1].expand(6),
    "overlapping": lambda room: room.as_strided((2, 3), (1, 1)),
    "half": lambda room: room[:3].view(torch.half),
    "double": lambda room: room.view(torch.float64),
    "int": lambda room: room[:6].view(torch.int32),
    "flag": lambda room: room[:1].view(torch.int32).zero_(),
    "bytes": lambda room: room[:2].view(torch.uint8)[:6],
    "sparse": lambda room: room[:6].to_sparse(),
    "host": lambda room: torch.ones(6),
    "meta": lambda room: torch.ones(6, device="meta"),
    "freed": lambda room: freed(room.device),
    "fake": lambda room: fake(room.device),
    "wrapper": lambda room: Wrapper(room.device),
    "none": lambda room: None,
    "text": lambda room: "tensor",
}
kinds = st.just("good") | st.sampled_from(sorted(VALUES))
quick = settings(
    max_examples=300, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)


@contextlib.contextmanager
def guarded(device):
    memory = torch.full((64, 44), GUARD, device=device)
    rooms = iter(memory[:, 16:28])
    yield lambda kind: VALUES[kind](next(rooms))
    assert (memory[:, :16] == GUARD).all() and (memory[:, 28:] == GUARD).all()


def test_the_property_covers_every_rule():
    assert SHAPE_OF.keys() == RULES.keys()


@quick
@given(name=st.sampled_from(sorted(SHAPE_OF)), data=st.data())
def test_any_lists_are_run_left_out_or_refused(device, reader, name, data):
    lists, setting_count = SHAPE_OF[name]
    mostly = lambda usual, *rare: data.draw(st.sampled_from([usual] * 24 + list(rare)))  # noqa: E731
    with guarded(device) as make, contextlib.suppress(TypeError, ValueError):
        columns = [[make(data.draw(kinds)) for _ in range(mostly(2, 0, 3))] for _ in range(mostly(lists, 1, 7))]
        columns = [mostly(column, None, 5) for column in columns]
        scalars = [make(mostly("none", *VALUES)) for _ in range(3)]
        per_row = mostly(torch.ones(2 + 2 * (name == "lamb_weights"), device=device), None, make("one"))
        values = mostly([0.5] * setting_count, [0.5] * 12, [None] * setting_count, make("good"), None)
        allocate = mostly(lambda n: torch.empty(n, device=device), None, lambda n: make("one"))
        index = mostly(-1 if device == "cpu" else 0, -7, -1, 99)
        left, _ = chosen.extension.apply(name, index, columns, values, *scalars, per_row, allocate)
        assert set(left) <= set(range(len(columns[0])))


@quick
@given(st.lists(st.sampled_from(["one", "flag"]) | kinds, min_size=5, max_size=5))
def test_scalar_operations_refuse_ill_formed_state(device, picks):
    with guarded(device) as make:
        a, b, c, d, e = map(make, picks)
        with pytest.raises((TypeError, ValueError)):
            chosen.extension.update_scale(a, b, c, d, (e,), True, 1, 1, 1, 1, 0)
        with pytest.raises((TypeError, ValueError)):
            chosen.extension.finish_step(a)
        with contextlib.suppress(TypeError, ValueError):
            chosen.extension.clip_factor(a, d, 1, b, c)
        with contextlib.suppress(TypeError, ValueError):
            chosen.extension.clear_flag(a)


@pytest.mark.parametrize("kind", ["strided", "expanded", "double", "int", "sparse", "meta", "freed", "fake", "wrapper"])
def test_tensors_without_flat_float_memory_are_left_out(device, reader, kind):
    with guarded(device) as make:
        columns = [[make("good"), make("good")], [make("good"), make(kind)]]
        left, _ = chosen.extension.apply("copy", -1 if device == "cpu" else 0, columns, (), *[None] * 5)
    assert left == [1]


@pytest.mark.parametrize(
    ("sizes", "dtype", "error", "message"),
    [([3, 3], torch.float32, ValueError, "one length"), ([4], torch.float32, ValueError, "same shape"),
     ([3], torch.int64, TypeError, "floating-point")],
)  # fmt: skip
def test_mismatched_lists_get_a_clear_error(device, backend, sizes, dtype, error, message):
    with pytest.raises(error, match=message):
        kernels.copy([torch.ones(3, device=device)], [torch.ones(n, dtype=dtype, device=device) for n in sizes])


def test_a_call_that_is_launched_in_parts_has_each_row_once(device):
    """Even a tensor of one element is a chunk, and the first launch comes after 4,096."""
    counters = torch.arange(20_000.0, device=device)
    rows = list(counters.unbind())
    with kernels.use("extension"):
        with pytest.raises(TypeError, match="expected a tensor"):
            kernels.count([*rows, "tensor"])
        kernels.count(rows)
    assert counters.tolist() == list(range(1, 20_001))


def test_a_torch_with_the_exchange_api_is_read_through_it():
    assert chosen.extension.attach(versions.EXCHANGE_API, private.current_stream) == (versions.EXCHANGE_API is not None)


def test_either_reader_tells_layouts_and_dtypes_apart(device, reader):
    source = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    targets = [torch.zeros_like(source, dtype=dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    others = [torch.zeros(source.shape, device=device), torch.zeros_like(source, dtype=torch.int32)]
    columns = [[source] * 5, targets + others]
    left, _ = chosen.extension.apply("copy", -1 if device == "cpu" else 0, columns, (), *[None] * 5)
    assert left == [3, 4]
    assert all(torch.equal(target, source.to(target.dtype)) for target in targets)
