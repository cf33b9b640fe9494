"""Which thread runs a backward pass on a GPU, and that the results are the same."""

import contextlib
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shim as amp
from shim.core.loop import backward_thread
from shim.torch_private.tensors import gpus_in_use

pytestmark = pytest.mark.gpu


def one_pass(level, inside=contextlib.nullcontext):
    """The gradients, and whether this thread computed them."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).cuda()
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), opt_level=level, verbosity=0)
    inputs, threads = torch.randn(4, 8, device="cuda", requires_grad=True), []
    inputs.register_hook(lambda _: threads.append(threading.get_ident()))
    loss = checkpoint(model, model(inputs), use_reentrant=True).square().mean() / 64
    with amp.scale_loss(loss, optimizer) as scaled_loss, inside():
        scaled_loss.backward()
    return [param.grad for param in amp.master_params(optimizer)], threads == [threading.get_ident()]


@pytest.mark.parametrize("level", ["O0", "O1", "O2", "O5"])
def test_the_scripts_thread_gives_the_bits_of_autograds(level):
    ours, was_here = one_pass(level)
    assert was_here == (gpus_in_use() == 1)
    assert torch.autograd.is_multithreading_enabled()
    theirs, was_here = one_pass(level, lambda: torch.autograd.set_multithreading_enabled(True))
    assert not was_here
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_several_gpus_keep_their_threads(monkeypatch):
    monkeypatch.setattr(backward_thread, "gpus_in_use", lambda: 2)
    assert not one_pass("O2")[1]


def test_ranks_keep_their_threads(monkeypatch):
    monkeypatch.setattr(backward_thread, "ddp", SimpleNamespace(running=lambda: True))
    monkeypatch.setattr(backward_thread, "dist", SimpleNamespace(get_world_size=lambda: 2))
    assert not one_pass("O2")[1]


@pytest.mark.filterwarnings("ignore")  # the compiler's own
@pytest.mark.parametrize("level", ["O0", "O1"])
def test_a_checkpoint_in_a_compiled_step_draws_the_same_masks_again(level):
    layer = nn.Linear(16, 16).cuda()
    layer, optimizer = amp.initialize(
        layer, torch.optim.SGD(layer.parameters(), 0.0), opt_level=level, loss_scale=1.0, verbosity=0
    )

    def block(x):
        assert not x.isnan().any().item()  # ends the graph, so that the first forward runs eagerly
        return nn.functional.dropout(layer(x), 0.5)

    def step(x):
        y = checkpoint(block, x * 2, use_reentrant=True)
        with amp.scale_loss(y.sum(), optimizer) as scaled_loss:
            scaled_loss.backward()
        return y

    y = torch.compile(step)(torch.randn(8, 16, device="cuda", requires_grad=True))
    torch.testing.assert_close(layer.bias.grad, 2.0 * (y != 0).sum(0))


def test_a_failed_block_gives_the_threads_back():
    with pytest.raises(ZeroDivisionError):
        one_pass("O1", lambda: 1 / 0)
    assert torch.autograd.is_multithreading_enabled()


def test_a_gpu_that_holds_a_tensor_is_in_use():
    torch.zeros(1, device="cuda")
    assert 1 <= gpus_in_use() <= torch.cuda.device_count()
