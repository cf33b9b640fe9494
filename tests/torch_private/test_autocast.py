import inspect

import pytest
import torch

from shim.torch_private import autocast as private
from shim.torch_private.script import script_as

aten = torch.ops.aten


@pytest.mark.parametrize("start", [torch.Tensor.backward, lambda y: torch.autograd.grad(y, y)])
def test_every_backward_goes_through_the_engine_entries(start, monkeypatch):
    calls = []
    for owner, name in private.ENGINE_ENTRIES:
        monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(args) or (None,))
    start(torch.ones((), requires_grad=True))
    assert len(calls) == 1


def test_a_custom_functions_node_is_built_in_forward_and_entered_in_backward(monkeypatch):
    class Double(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    events = []
    monkeypatch.setattr(private.FUNCTION_NODE, "__init__", lambda node: events.append("built"))
    for name in private.NODE_ENTRIES:
        monkeypatch.setattr(private.FUNCTION_NODE, name, lambda node, grad: events.append("entered"))
    y = Double.apply(torch.ones((), requires_grad=True))
    assert events == ["built"]
    y.backward()
    assert events == ["built", "entered"]


def test_data_parallel_starts_its_threads_through_the_entry(monkeypatch):
    assert next(iter(inspect.signature(getattr(*private.THREAD_ENTRY)).parameters)) == "modules"
    monkeypatch.setattr(*private.THREAD_ENTRY, lambda modules, *rest: modules)
    assert torch.nn.DataParallel(torch.nn.ReLU(), device_ids=[0]).parallel_apply(["replica"], [], []) == ["replica"]


def test_operators_and_their_rules():
    assert set(private.operators("sum")) == {aten.sum.default, aten.sum.dim_IntList}
    assert private.has_rule(aten.mm.default, "cpu")
    assert private.has_rule(aten.exp.default, "cuda")
    assert not private.has_rule(aten.add.Tensor, "cuda")


def test_a_rule_replaces_autocasts_quietly_until_it_is_removed(capfd):
    op, x = aten.mm.default, torch.ones(1, 1)
    remove = private.register("cpu", {op: lambda *args: private.call_plainly("cpu", op, args, {})})
    with torch.autocast("cpu", torch.float16):
        try:
            assert x.mm(x).dtype == torch.float32
        finally:
            remove()
        assert x.mm(x).dtype == torch.float16
    assert capfd.readouterr() == ("", "")


def test_the_compiler_starts_no_graph_in_an_uncompiled_function():
    graphs = []

    @private.uncompiled
    def skipped(x):
        return x + 1

    def compiled(x):
        return x + 1

    for fn, count in ((skipped, 0), (compiled, 1)):
        torch.compile(fn, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(1))
        assert len(graphs) == count


def test_script_as_adds_and_removes_a_built_in():
    def wrapper(x):
        return torch.exp(x)

    undo = script_as(wrapper, torch.exp)
    assert torch.jit._builtins._find_builtin(wrapper) == "aten::exp"
    undo()
    assert torch.jit._builtins._find_builtin(wrapper) is None


def test_shared_storage():
    flat = torch.ones(4)
    assert private.shared_storage([flat[:2], flat[2:]]).nbytes() == 16
    assert private.shared_storage([flat, flat.clone()]) is None
    found = []
    torch.vmap(lambda x: found.append(private.shared_storage([x])) or x)(flat)
    assert found == [None]


def test_code_knows_whether_a_compiled_function_called_it():
    ask = private.untraced(lambda: private.below_compiled_code())
    assert torch.compile(lambda x: (x + 1, ask()), backend="eager")(torch.ones(1))[1]
    assert not ask()
