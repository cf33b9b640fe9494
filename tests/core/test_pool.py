"""The masters' gradients are reused only where no one can tell."""

import pytest
import torch
from torch import nn

import shim as amp
from shim.core.pool import GradientPool

HOLDS = {
    "itself": lambda grad: grad,
    "view": lambda grad: grad[1:],
    "data": lambda grad: grad.data,
    "as-another-grad": lambda grad: (owner := torch.zeros_like(grad), setattr(owner, "grad", grad))[0],
}


@pytest.mark.parametrize("size", [4, 1 << 17])
@pytest.mark.parametrize("hold", HOLDS)
def test_a_gradient_that_the_script_keeps_is_never_overwritten(device, size, hold):
    model = nn.Linear(1, size, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    amp.initialize(model, optimizer, opt_level="O2", loss_scale=4, verbosity=0)
    kept = {}
    for value in range(1, 6):
        with amp.scale_loss(model.weight.float().sum() * value, optimizer) as scaled:
            scaled.backward()
        if value % 2:
            kept[value] = HOLDS[hold](next(amp.master_params(optimizer)).grad)
        optimizer.step()
    for value, held in kept.items():
        assert (held.grad if hold == "as-another-grad" else held).unique().tolist() == [value]


def test_tensors_are_reused_and_large_ones_free_their_memory(device):
    pool, masters = GradientPool(), [torch.ones(4, device=device), torch.ones(1 << 17, device=device)]
    for tensor in pool.lend(masters):
        tensor.seen = True
    del tensor
    pool.reclaim()
    assert [storage.nbytes() for storage in pool._storages] == [16, 0]
    assert [(t.seen, t.untyped_storage().nbytes()) for t in pool.lend(masters)] == [(True, 16), (True, 1 << 19)]


def test_a_tensor_that_numpy_has_seen_is_let_go():
    pool, masters = GradientPool(), [torch.ones(1 << 17)]
    pool.lend(masters)[0].numpy()
    pool.private = False
    pool.reclaim()
    assert pool.lend(masters)[0].fill_(1).sum() == 1 << 17
