import inspect

import torch
from torch import nn

from shim.torch_private.autocast import inside_backward
from shim.torch_private.parallel import BatchNormBase, CudaSyncBatchNorm, ManualReducer, after_backward


def test_callbacks_run_in_order_after_the_gradients(device):
    x, seen = torch.ones(1, device=device, requires_grad=True), []

    def first():
        seen.append(x.grad.item())
        after_backward(lambda: seen.append("queued by a callback"))

    def hook(_):
        seen.append(inside_backward())
        after_backward(first)
        after_backward(lambda: seen.append("second"))

    y = 2 * x
    y.register_hook(hook)
    y.backward()
    assert seen == [True, 2, "second", "queued by a callback"]
    assert not inside_backward()


def test_the_base_covers_batch_norms_only():
    assert all(issubclass(kind, BatchNormBase) for kind in (nn.BatchNorm1d, nn.BatchNorm3d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm2d, BatchNormBase)


def test_the_cuda_function_takes_our_arguments():
    names = "input weight bias running_mean running_var eps momentum process_group world_size"
    assert " ".join(list(inspect.signature(CudaSyncBatchNorm.forward).parameters)[1:]) == names


def add_ten(state, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer().add_(10))
    return done


def test_the_reducer_obeys_its_controls(one_rank):
    layer = nn.Linear(1, 1)
    ddp = nn.parallel.DistributedDataParallel(layer)
    ddp.register_comm_hook(None, add_ten)
    reducer = ManualReducer(ddp)
    assert [id(p) for p in reducer.parameters] == [id(layer.weight), id(layer.bias)]

    reducer.arm()
    reducer.disarm()
    layer.weight.sum().backward()
    assert (layer.weight.grad.item(), layer.bias.grad) == (1, None)

    for gradients in (12, 10), (23, 20):
        loss = layer.weight.sum()
        loss.register_hook(lambda _: after_backward(lambda: reducer.hand_in(1)))
        reducer.arm()
        loss.backward()
        reducer.sort_buckets()
        assert (layer.weight.grad.item(), layer.bias.grad.item()) == gradients
