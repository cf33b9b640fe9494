"""The masters' gradients are reused only where no one can tell."""

import pytest
import torch
from torch import nn

import shim as amp
from shim.core.grads.buffers import MasterGradBuffers

HOLDS = {
    "itself": lambda grad: grad,
    "view": lambda grad: grad[1:],
    "data": lambda grad: grad.data,
    "storage": lambda grad: grad.new_empty(0).set_(grad.untyped_storage()),
    "dlpack": torch.from_dlpack,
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


def test_small_tensors_are_reused_until_the_script_can_reach_them(device):
    buffers, masters = MasterGradBuffers(), [torch.ones(4, device=device), torch.ones(1 << 17, device=device)]
    first = buffers.lend(masters)
    buffers.reclaim()
    second = buffers.lend(masters)
    assert [now is before for now, before in zip(second, first, strict=True)] == [True, False]
    buffers.give_away()
    assert buffers.lend(masters)[0] is not first[0]
