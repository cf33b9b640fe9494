"""One process. matrix/distributed has the cases with several ranks."""

import copy

import pytest
import torch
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


def test_conversion_warns_when_it_drops_a_forward():
    class Activated(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.warns(UserWarning, match="'0' \\(Activated\\) has a forward of its own"):
        convert_syncbn_model(nn.Sequential(Activated(4)))


def test_a_lazy_batch_norm_is_refused_before_anything_is_converted():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.LazyBatchNorm1d())
    with pytest.raises(ValueError, match="'1' is a lazy batch norm"):
        convert_syncbn_model(model)
    assert type(model[0]) is nn.BatchNorm1d
