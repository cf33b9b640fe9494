import pytest
import torch
from torch import nn

from shim.torch_private import modules as private


def test_own_tensors_are_listed_under_every_name():
    module = nn.Linear(1, 1, bias=False)
    module.alias = module.weight
    module.child = nn.BatchNorm1d(1)
    module.register_buffer("absent", None)
    module.register_buffer("table", torch.ones(1))
    assert [name for name, _ in private.parameters(module)] == ["weight", "alias"]
    private.set_buffer(module, "table", torch.zeros(1))
    assert private.buffers(module) == [("table", 0)]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning", "ignore:.*torch.jit.*:FutureWarning")
def test_batch_norms_are_recognised():
    norms = [nn.BatchNorm2d(1), nn.SyncBatchNorm(1), nn.LazyBatchNorm1d(), torch.jit.script(nn.BatchNorm1d(1))]
    assert all(map(private.is_batch_norm, norms))
    assert not any(map(private.is_batch_norm, [nn.InstanceNorm1d(1), nn.LayerNorm(1)]))


def test_compiled_part():
    module = nn.Linear(1, 1)
    assert private.compiled_part(torch.compile(module, backend="eager")) is module
    assert private.compiled_part(module) is None


def test_checkpoint_hooks_get_the_module_and_the_prefix():
    model, calls = nn.Sequential(nn.Linear(1, 1)), []

    def hook(module, state, prefix, *rest):
        calls.append((module, prefix))

    assert not private.has_state_dict_hook(model[0], hook)
    private.add_checkpoint_hooks(model[0], hook, hook)
    assert private.has_state_dict_hook(model[0], hook)
    model.load_state_dict(model.state_dict())
    assert calls == [(model[0], "0.")] * 2


def test_replicate_calls_the_method_on_the_instance():
    source = torch.nn.parallel.replicate.__code__
    assert private.REPLICATE in source.co_names
    assert getattr(nn.Linear(1, 1), private.REPLICATE)()._is_replica
