"""One process. matrix/distributed has the cases with several ranks."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shim as amp
from shim.parallel import SyncBatchNorm, convert_syncbn_model


def network():
    torch.manual_seed(0)
    shared = nn.BatchNorm1d(3, eps=0.1, momentum=None)
    bare = nn.BatchNorm1d(3, affine=False, track_running_stats=False)
    return nn.Sequential(shared, nn.Sequential(bare, nn.InstanceNorm1d(3)), shared, nn.BatchNorm1d(3))


def test_conversion_keeps_tensors_flags_and_results(device):
    model = network().to(device)
    model[0].weight.requires_grad_(False)
    model[3].eval()
    original, parameters = copy.deepcopy(model), list(model.parameters())
    assert convert_syncbn_model(model) is model
    kinds = [type(layer) for layer in (model[0], *model[1], model[2], model[3])]
    assert kinds == [SyncBatchNorm, SyncBatchNorm, nn.InstanceNorm1d, SyncBatchNorm, SyncBatchNorm]
    assert all(now is then for now, then in zip(model.parameters(), parameters, strict=True))
    assert (model[0].training, model[3].training, model[0].weight.requires_grad) == (True, False, False)
    x, y = torch.randn(2, 4, 3, 5, device=device)
    torch.testing.assert_close(model(x), original(x))
    torch.testing.assert_close(model.eval()(y), original.eval()(y))
    torch.testing.assert_close(model.state_dict(), original.state_dict())


def test_a_bare_layer_is_converted_with_the_options():
    layer = convert_syncbn_model(nn.BatchNorm2d(3), channel_last=True)
    assert layer(torch.randn(2, 4, 4, 3)).shape == (2, 4, 4, 3)


def test_statistics_stand_still_once_tracking_is_switched_off():
    layer = SyncBatchNorm(1)
    layer.track_running_stats = False
    assert layer(torch.tensor([[1.0], [3.0]])).flatten().tolist() == pytest.approx([-1, 1], abs=1e-4)
    assert (layer.running_mean.item(), layer.num_batches_tracked.item()) == (0, 0)


def test_it_stays_float32_at_o2(device):
    model = amp.initialize(nn.Sequential(nn.Linear(2, 3), SyncBatchNorm(3)).to(device), opt_level="O2", verbosity=0)
    assert (model[0].weight.dtype, model[1].weight.dtype) == (torch.float16, torch.float32)


@pytest.mark.parametrize("shape", [(3,), (2, 4, 3)])
def test_a_wrong_shape_is_refused_before_it_counts(shape):
    layer = SyncBatchNorm(3)
    with pytest.raises(ValueError, match="3 channels in dimension 1"):
        layer(torch.zeros(shape))
    assert layer.num_batches_tracked == 0


class Activated(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act, self.gain = nn.PReLU(), nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return self.act(super().forward(x)) * self.gain


class Functional(nn.BatchNorm1d):
    """As timm's BatchNormAct2d."""

    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, self.training, 0.3).relu()


class FrozenByForward(nn.BatchNorm1d):
    def forward(self, x):
        return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, training=False)


class FrozenByMode(nn.BatchNorm1d):
    def train(self, mode=True):
        return super().train(False)


class OnTorchsSync(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.fixture
def twin_rank(monkeypatch):
    """A second rank whose batch is this one's plus 1."""

    def all_gather(gathered, ours, group):
        gathered[0].copy_(ours)
        gathered[1].copy_(ours)[1].add_(1)  # the rows are count, mean and squared deviations

    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda group: 2)
    monkeypatch.setattr(dist, "all_gather", all_gather)


SUBCLASSES = [Activated, Functional, FrozenByForward, FrozenByMode, OnTorchsSync]


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_a_subclass_keeps_what_it_adds_and_shares_statistics(kind, request):
    original, x = nn.Sequential(kind(3)).train(), torch.arange(12.0).view(4, 3).sin()
    model = convert_syncbn_model(copy.deepcopy(original)).train()
    assert isinstance(model[0], kind) and isinstance(model[0], SyncBatchNorm)
    want = original(torch.cat([x, x + 1]))[:4]
    request.getfixturevalue("twin_rank")
    torch.testing.assert_close(model(x), want)
    counter = "0.num_batches_tracked"
    torch.testing.assert_close(*({**m.state_dict(), counter: 0} for m in (model, original)))
    torch.testing.assert_close(model.eval()(x), original.eval()(x))


@pytest.mark.parametrize("kind", SUBCLASSES)
def test_a_converted_subclass_can_be_copied_pickled_and_converted_again(kind, device):
    original, x = kind(3).to(device), torch.randn(4, 3, device=device)
    layer = convert_syncbn_model(original)
    assert type(original) is kind
    for clone in copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), convert_syncbn_model(layer):
        assert type(clone) is type(layer)
        torch.testing.assert_close(clone(x), original(x))


def test_hooks_and_attributes_survive():
    model = nn.Sequential(nn.BatchNorm1d(1))
    model[0].tag = "stem"
    model[0].register_forward_hook(lambda module, inputs, output: output * 0 + 7)
    convert_syncbn_model(model)
    assert (model[0].tag, model(torch.randn(2, 1)).tolist()) == ("stem", [[7], [7]])


def test_a_lazy_batch_norm_is_refused_before_anything_is_converted():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.LazyBatchNorm1d())
    with pytest.raises(ValueError, match="'1' is a lazy batch norm"):
        convert_syncbn_model(model)
    assert type(model[0]) is nn.BatchNorm1d
