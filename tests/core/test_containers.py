import dataclasses
from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from shim.core.nested.walk import cast_floats
from shim.torch_private import versions

Pair = namedtuple("Pair", "x ids")


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    ids: torch.Tensor


class Batch:
    def __init__(self, x, ids):
        self.x, self.ids = x, ids

    def to(self, target):
        return type(self)(self.x.to(target), self.ids.to(target))


class InPlace(Batch):
    def to(self, target):
        self.x, self.ids = self.x.type(target), self.ids.type(target)


class DeviceOnly(Batch):
    def to(self, device):
        return DeviceOnly(self.x.to(device=device), self.ids.to(device=device))


class Delegating:
    def __init__(self, **fields):
        self._fields = fields

    def __getattr__(self, name):
        return self._fields[name]

    def to(self, target):
        for name, value in self._fields.items():
            self._fields[name] = value.to(target)
        return self


class Private:
    __slots__ = ("__x", "ids")
    x = property(lambda self: self.__x)

    def __init__(self, x, ids):
        self.__x, self.ids = x, ids

    def to(self, device):
        torch.device(device)


class Slotted:
    __slots__ = ("ids", "x")
    __init__, to = Batch.__init__, Batch.to


class Named(OrderedDict):
    def __init__(self, name, **items):
        super().__init__(**items)
        self.name = name


class Dotted(dict):
    __getattr__ = dict.__getitem__


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


@dataclasses.dataclass
class Output(OrderedDict):
    """Both a dataclass and a mapping, as transformers' outputs are."""

    x: torch.Tensor = None
    ids: torch.Tensor = None

    def __post_init__(self):
        self.update(vars(self))

    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


class Point(tuple):
    def __new__(cls, x, ids):
        return super().__new__(cls, (x, ids))


def by_position(value):
    return value[0], value[1]


def by_key(value):
    return value["x"], value["ids"]


def by_attribute(value):
    return value.x, value.ids


KINDS = {
    **{cls.__name__: (lambda x, ids, cls=cls: cls([x, ids]), by_position) for cls in (tuple, list, deque, UserList)},
    **{cls.__name__: (cls, by_key) for cls in (dict, OrderedDict, UserDict, Dotted)},
    **{cls.__name__: (cls, by_attribute) for cls in (Pair, Frozen, Batch, Slotted, Mirrored, Output, SimpleNamespace)},
    **{cls.__name__: (cls, by_attribute) for cls in (InPlace, DeviceOnly, Delegating, Private)},
    "Point": (Point, by_position),
    "Named": (lambda **items: Named("batch", **items), lambda value: value.name and by_key(value)),
    "defaultdict": (lambda **items: defaultdict(list, items), by_key),
    "proxy": (lambda **items: MappingProxyType(items), by_key),
    "max": (lambda x, ids: torch.return_types.max([x, ids]), by_position),
    "nested": (lambda **items: [{"inner": (Batch(**items), None, "text")}], lambda v: by_attribute(v[0]["inner"][0])),
}


@pytest.mark.parametrize("kind", KINDS)
def test_types_and_integers_are_kept_and_the_original_is_untouched(kind):
    build, read = KINDS[kind]
    x, ids = torch.tensor([0.5]), torch.tensor([50257])
    value = build(x=x, ids=ids)
    cast = cast_floats(value, torch.float16)
    assert type(cast) is type(value)
    assert (read(cast)[0].dtype, read(cast)[0].item()) == (torch.float16, 0.5)
    assert read(cast)[1] is ids
    assert read(value)[0] is x
    assert cast_floats(value, torch.float32) is value


def test_an_objects_own_to_decides_what_is_cast():
    class Sample:
        def __init__(self, image, boxes, depth):
            self.image, self.boxes, self.depth = image, torch.as_tensor(boxes, dtype=torch.float32), depth

        def to(self, target):
            return Sample(self.image.to(target), self.boxes.to(target), self.depth)

    sample = Sample(torch.ones(1), torch.tensor([400.0, 300.0]), torch.tensor([1e6]))
    cast = cast_floats(sample, torch.float16)
    assert (cast.image.dtype, cast.boxes.prod().item(), cast.depth.item()) == (torch.float16, 120000, 1e6)


@pytest.mark.parametrize("store", [lambda **items: defaultdict(list, items), UserDict, SimpleNamespace])
def test_an_in_place_to_does_not_reach_the_callers_data(store):
    class Stored(Batch):
        def to(self, target):
            fields = vars(self.x) if isinstance(self.x, SimpleNamespace) else self.x
            fields["x"] = fields["x"].to(target)
            return self

    x = torch.ones(1)
    batch, read = Stored(store(x=x), None), lambda b: b.x.x if isinstance(b.x, SimpleNamespace) else b.x["x"]
    assert read(cast_floats(batch, torch.float16)).dtype == torch.float16
    assert read(batch) is x


def test_a_module_in_a_batch_object_is_left_alone():
    cast = cast_floats(Batch(torch.ones(1), torch.nn.Linear(1, 1)), torch.float16)
    assert (cast.x.dtype, cast.ids.weight.dtype) == (torch.float16, torch.float32)


def test_a_dtype_is_not_stored_as_a_device():
    class Placed(Batch):
        def to(self, device):
            self.x, self.device = self.x.to(device), device
            return self

    cast = cast_floats(Placed(torch.ones(1), None).to("cpu"), torch.float16)
    assert (cast.x.dtype, cast.device) == (torch.float16, "cpu")


def test_a_batch_of_integers_is_passed_as_it_is_also_in_a_whole_graph():
    class Masked(Batch):
        def __init__(self, x, ids):
            self.x, self.ids, self.mask = x, ids, ids >= 0

    batch = Masked(torch.arange(2), torch.arange(2))
    assert cast_floats(batch, torch.float16) is batch
    whole = torch.__version__ >= "2.13"  # the compiler of 2.11 can't list an object's attributes
    assert torch.compile(cast_floats, backend="eager", fullgraph=whole)(batch, torch.float16) is batch
    torch.compiler.reset()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning")
def test_a_dataclass_with_a_to_is_cast_alike_when_compiled():
    @dataclasses.dataclass
    class Sample:
        image: torch.Tensor
        boxes: torch.Tensor

        def to(self, target):
            return Sample(self.image.to(target), self.boxes)

    for function in cast_floats, torch.compile(cast_floats, backend="eager"):
        cast = function(Sample(torch.ones(1), torch.ones(1)), torch.float16)
        assert (cast.image.dtype, cast.boxes.dtype) == (torch.float16, torch.float32)
    torch.compiler.reset()


def test_a_packed_sequence_stays_one():
    packed = pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False)
    cast = cast_floats(packed, torch.float16)
    assert (type(cast), cast.data.dtype) == (type(packed), torch.float16)
    assert cast.batch_sizes is packed.batch_sizes
    assert cast.unsorted_indices is packed.unsorted_indices


def test_other_things_pass_as_they_are():
    others = [torch.nn.Linear(1, 1), iter([torch.ones(1)]), torch.ones(1, dtype=torch.complex64), Frozen, range(3)]
    assert cast_floats(others, torch.float16) is others
    assert others[0].weight.dtype == torch.float32


def test_a_container_may_hold_itself():
    loop = [torch.ones(1)]
    loop.append(loop)
    assert cast_floats(loop, torch.float16)[0].dtype == torch.float16


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("kind", KINDS)
def test_the_compiler_gives_the_same(kind):
    build, read = KINDS[kind]
    value = build(x=torch.tensor([0.5]), ids=torch.tensor([50257]))
    later = ("OrderedDict", "Pair", "Frozen") if versions.COMPILER_REBUILDS_CONTAINERS else ()
    whole = kind in ("tuple", "list", "dict", *later)
    cast = torch.compile(cast_floats, backend="eager", fullgraph=whole)(value, torch.float16)
    torch.compiler.reset()
    assert type(cast) is type(value)
    torch.testing.assert_close(read(cast), read(cast_floats(value, torch.float16)))
