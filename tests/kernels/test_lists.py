import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shim.kernels import lists
from shim.kernels.backend import extension

ITEMS = [None, torch.ones(2), torch.ones(2), torch.nn.Parameter(torch.ones(())), torch.eye(2).to_sparse(), "text"]
picks = st.lists(st.integers(0, len(ITEMS) - 1), max_size=9)


@pytest.fixture(params=["", "plain_"], scope="module")
def chores(request):
    return [getattr(lists, request.param + name) for name in ("gather", "same", "count_none")]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(picks, picks, st.sampled_from([list, tuple]))
def test_objects_are_told_apart_by_identity(chores, first, second, kind):
    gather, same, count_none = chores
    one, other, twin = (kind(ITEMS[i] for i in places) for places in (first, second, first))
    assert same(one, twin)
    assert same(one, other) == (first == second)
    assert count_none(one) == first.count(0)
    assert gather(iter(one), "__class__") == [type(item) for item in one]


def test_a_missing_attribute_is_an_error(chores):
    with pytest.raises(AttributeError, match="grad"):
        chores[0]([torch.ones(1), None], "grad")


def test_a_property_may_empty_the_list(chores):
    class Destructive(torch.Tensor):
        @property
        def grad(self):
            tensors.clear()
            return 1

    tensors = [torch.ones(1).as_subclass(Destructive) for _ in range(9)]
    assert set(chores[0](tensors, "grad")) == {1}


def test_the_extension_finds_what_to_prefetch_on_this_torch():
    assert extension.looks_ahead()
