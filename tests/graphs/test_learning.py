"""A sped-up script learns what the eager one does. Each script here is one habit that a bare CUDA graph gets wrong."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shim as amp
from tests.graphs.runs import Net, compare, size

pytestmark = pytest.mark.usefixtures("generous")
REPLAYED, EAGER = [], []
SETTINGS = {"gain": 1.0}


def replayed(script):
    """Its last steps must come from graphs."""
    REPLAYED.append(script)
    return script


def eager_because(words):
    return lambda script: EAGER.append(pytest.param(script, words, id=script.__name__))


@replayed
def dropout(run):
    run.train(Net(lambda net, x: net.last(F.dropout(net.hidden(x), 0.3, net.training))))


def dropout_of_a_transpose(run):
    run.train(Net(lambda net, x: net.last(F.dropout(net.hidden(x).t(), 0.3).t())))


@replayed
def a_tensor_is_made_from_a_size(run):
    def body(net, x):
        ones = torch.FloatTensor(x.size()).fill_(1)
        return inner(net, x) * ones.sum().item()

    def inner(net, x):
        return net.last(net.hidden(x)) / 48

    run.train(Net(body))


@replayed
def an_attribute_and_a_global_change(run):
    def change(step):
        net.rate, SETTINGS["gain"] = 0.1 * (step > 4), 1.0 + (step > 7)

    net = Net(lambda net, x: net.last(F.dropout(net.hidden(x), net.rate)) * SETTINGS["gain"])
    run.train(net, steps=11, before=change)


@replayed
def darts_drops_more_paths_each_epoch(run):
    def body(net, x):
        x = net.hidden(x) + 1
        if net.rate > 0:
            x.div_(1 - net.rate).mul_(x.new_empty(len(x), 1).bernoulli_(1 - net.rate))
        return net.last(x)

    net = Net(body)
    run.train(net, steps=16, before=lambda step: setattr(net, "rate", 0.1 * (step // 4)))


@replayed
def a_layer_is_swapped_and_a_batch_norm_frozen(run):
    def change(step):
        if step == 5:
            net.activation, _ = nn.Sigmoid(), net.norm.eval()

    net = Net(lambda net, x: net.last(net.activation(net.hidden(x))), activation=nn.ReLU())
    run.train(net, steps=10, before=change)


@replayed
def a_counter(run):
    def body(net, x):
        net.calls += 1
        net.seconds += 0.5
        return net.last(net.hidden(x)) * (2 if net.calls > 7 else 1)

    net = run.train(Net(body, calls=0, seconds=0.0), steps=11)
    assert (net.calls, net.seconds) == (11, 5.5)


@replayed
def pythons_and_numpys_random(run):
    def body(net, x):
        x = net.hidden(x)
        x = x.flip(1) if random.random() < 0.5 else x
        return net.last(x * random.choice([1, 2]) if np.random.rand() < 0.5 else x)

    run.train(Net(body), steps=14)


@replayed
def a_shuffle_and_a_generator_of_its_own(run):
    def body(net, x):
        gains = [1, 2]
        random.shuffle(gains)
        return net.last(net.hidden(x)) * (gains[0] if net.generator.random() < 0.9 else 1)

    run.kept.append(run.train(Net(body, generator=random.Random(1)), steps=10).generator.random())


@replayed
def a_branch_on_data(run):
    def body(net, x):
        x = net.hidden(x)
        return net.last(x) if x[0, 0] > 0 else x[:, :4] * 2

    run.train(Net(body), steps=12)


@replayed
def two_forwards_before_a_backward(run):
    run.train(Net(), lambda net, step: size(net(run.batch()) * net(run.batch())), steps=5)


@replayed
def outputs_and_gradients_are_kept(run):
    def loss(net, step):
        run.kept += [net(run.batch())] + [net.last.weight.grad] * (step > 0)
        return size(run.kept[-1 - (step > 0)])

    net, optimizer = run.prepare(Net())
    for step in range(7):
        value = loss(net, step)
        optimizer.zero_grad()
        run.backward(value, optimizer)
        optimizer.step()


@replayed
def a_forward_gets_no_backward(run):
    run.train(Net(), lambda net, step: (run.kept.append(net(run.batch())), size(net(run.batch())))[1], steps=5)


@replayed
def hooks_come_and_go(run):
    def change(step):
        if step == 5:
            hooks.append(net.first.register_forward_hook(lambda module, args, output: output * 2))
            net.last.weight.register_hook(lambda grad: grad * 3)
        if step == 6:
            hooks.pop().remove()
        if step == 8:
            net.last.register_forward_pre_hook(lambda module, args: args[0] + 1)

    net, hooks = Net(), []
    run.train(net, steps=11, before=change)


@replayed
def freezing(run):
    net = Net()
    run.train(net, steps=11, before=lambda step: net.first.requires_grad_(not 5 <= step < 9))


@replayed
def evaluation_and_a_short_last_batch(run):
    def loss(net, step):
        with torch.no_grad():
            run.kept.append(net.eval()(run.batch()))
        return size(net.train()(run.batch(3 if step == 6 else 6, 8)))

    run.train(Net(), loss, steps=9)


@replayed
def a_slice_of_a_batch(run):
    run.train(Net(), lambda net, step: size(net(run.batch(6, 9)[:, 1:])))


@replayed
def accumulation(run):
    net, optimizer = run.prepare(Net())
    for step in range(9):
        run.backward(size(net(run.batch())), optimizer)
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=step < 4)


@replayed
def shapes_vary(run):
    lengths = [2, 3, 4, 5, 6, 5, 6, 4, 4, 6, 5, 6]
    run.train(Net(), lambda net, step: size(net(run.batch(2 * lengths[step], 8))), steps=len(lengths))


@replayed
def a_weight_and_a_buffer_are_replaced(run):
    def change(step):
        if step == 5:
            net.norm.running_mean = torch.ones_like(net.norm.running_mean)
            net.last.bias.data = net.last.bias.data + 1

    net = Net()
    run.train(net, steps=9, before=change)


@replayed
def a_buffer_is_rebound_by_each_forward(run):
    def body(net, x):
        x = net.hidden(x)
        net.average = 0.5 * (net.average + x.detach().mean(0))
        return net.last(x - net.average)

    net = Net(body)
    net.register_buffer("average", torch.zeros(8))
    run.train(net, steps=10)


@replayed
def a_new_model_for_each_batch(run):
    def loss(net, step):
        twin, _ = run.prepare(Net())
        run.kept += torch.autograd.grad(size(twin(run.batch())), list(twin.parameters()))
        return size(net(run.batch()))

    run.train(Net(), loss)


@replayed
def a_plain_tensor_is_trained_too(run):
    net = Net(lambda net, x: net.last(net.hidden(x) * net.mix.softmax(0).to(x.dtype)))
    net.mix = torch.zeros(8, device=run.device, requires_grad=True)
    run.kept.append(run.train(net).mix.grad)


@replayed
def a_head_is_unused_at_first(run):
    net = Net(lambda net, x: (net.last(net.hidden(x)), net.side(x), x.argmax(1)), side=nn.Linear(8, 2))
    run.train(net, lambda net, step: sum(map(size, net(run.batch())[: 1 + (step > 6)])), steps=10)


@replayed
def the_loss_is_inside_and_is_divided_in_place(run):
    def body(net, x, *, labels):
        logits = net.last(net.hidden(x))
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}

    def loss(net, step):
        x = run.batch()
        return net(x, labels=x[:, :4].argmax(1))["loss"].div_(2)

    run.train(Net(body), loss)


@replayed
def host_constants_and_indices(run):
    def body(net, x):
        x = net.hidden(x)[torch.arange(6).flip(0)][:, [1, 0, 2, 3, 4, 5, 7, 6]]
        return net.last(x + torch.tensor(0.5, device=x.device) * torch.ones(8).to(x))

    run.train(Net(body))


@replayed
def a_view_of_a_convolution(run):
    def body(net, x):
        x = F.dropout(net.convolutions(x), 0.2)
        return net.last(net.convolutions[1](x).view(len(x), -1)[:, :8]), x

    def loss(net, step):
        logits, image = net(run.batch(6, 3, 4, 4))
        return size(logits) + size(image.view(-1))

    layers = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        run.train(Net(body, convolutions=layers), loss)


@replayed
def checkpoints_inside(run):
    def body(net, x):
        x = checkpoint(lambda x: net.first(x).tanh(), net.first(x), use_reentrant=True)
        return checkpoint(net.last, x, use_reentrant=False)

    run.train(Net(body))


@replayed
def a_generator_and_a_discriminator(run):
    (maker, for_maker), (judge, for_judge) = run.prepare(Net(lambda net, x: net.hidden(x))), run.prepare(Net())
    for _ in range(7):
        fake = maker(run.batch())
        for_judge.zero_grad()
        run.backward(size(judge(run.batch())), for_judge)
        run.backward(-size(judge(fake.detach())), for_judge)
        for_judge.step()
        for_maker.zero_grad()
        run.backward(size(judge(fake)), for_maker)
        for_maker.step()


@replayed
def two_backwards_through_one_forward(run):
    net, optimizer = run.prepare(Net(lambda net, x: net.last(F.dropout(net.hidden(x)))))
    for _ in range(8):
        optimizer.zero_grad()
        output = net(run.batch())
        run.backward(size(output), optimizer, retain_graph=True)
        run.backward(output.float().mean(), optimizer)
        optimizer.step()


@eager_because("differentiated again")
def a_gradient_penalty_that_starts_late(run):
    def loss(net, step):
        x = run.batch().requires_grad_()
        output = net(x)
        return size(output) + (size(torch.autograd.grad(output.sum(), x, create_graph=True)[0]) if step > 5 else 0)

    net = Net(lambda net, x: net.last(F.dropout(net.hidden(x))) * net.gain.mul_(1.1).clone())
    net.register_buffer("gain", torch.ones(4))
    run.train(net, loss)


@eager_because("takes the gradient of a result")
def the_gradient_of_features_is_changed(run):
    def loss(net, step):
        features, logits = net(run.batch())
        if step > 5:
            features.register_hook(lambda grad: -grad)
        return size(logits) + size(features)

    run.train(Net(lambda net, x: (features := net.hidden(x), net.last(features))), loss)


@eager_because("takes the gradient of a result")
def a_penalty_on_the_path_from_features(run):
    def loss(net, step):
        logits = net(run.batch())
        return size(torch.autograd.grad(size(logits), net.features, create_graph=True)[0]) if step > 5 else size(logits)

    def body(net, x):
        net.features = net.hidden(x)
        return net.last(net.features)

    run.train(Net(body), loss)


@eager_because("keep starting from other results")
def heads_take_turns(run):
    net = Net(lambda net, x: (net.last(net.hidden(x)), net.side(x)), side=nn.Linear(8, 2))
    run.train(net, lambda net, step: size(net(run.batch())[step % 2]), steps=9)


@eager_because("changes its input or a weight in place")
def forward_clamps_a_weight(run):
    def body(net, x):
        with torch.no_grad():
            net.last.weight.clamp_(-0.2, 0.2)
        return net.last(net.hidden(x))

    run.train(Net(body), steps=5)


@eager_because("checkpoints and running statistics")
def a_checkpoint_around_a_batch_norm(run):
    run.train(Net(lambda net, x: net.last(checkpoint(net.hidden, net.first(x), use_reentrant=True))), steps=5)


@eager_because("sparse gradient")
def a_sparse_embedding(run):
    net = Net(lambda net, x: net.last(net.table(x)), table=nn.Embedding(9, 8, sparse=True)).to(run.device)
    net, _ = run.prepare(net)
    for _ in range(5):
        size(net(torch.arange(4, device=run.device))).backward()
    run.kept.append(net.table.weight.grad.to_dense())


@pytest.mark.parametrize("script", REPLAYED)
def test_replayed(script, device, engine, capsys):
    compare(script, device)
    said = capsys.readouterr().err
    assert "runs with CUDA graphs" in said and "failed" not in said
    assert engine.counts["backward"] > engine.counts["__init__"] / 2


@pytest.mark.parametrize("script, words", EAGER)
def test_left_eager(script, words, device, engine, capsys):
    compare(script, device)
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("level", ["O1", "O2", "O5"])
@pytest.mark.parametrize("script", [dropout, two_backwards_through_one_forward])
def test_half_precision(script, level, device, engine):
    compare(script, device, level)
    assert engine.counts["backward"] >= 4


@pytest.mark.parametrize("reentrant", [True, False])
def test_the_whole_model_under_a_checkpoint(reentrant, device, engine):
    def script(run):
        net = Net(lambda net, x: net.last(F.dropout(net.hidden(x))))
        run.train(net, lambda net, step: size(checkpoint(net, run.batch().requires_grad_(), use_reentrant=reentrant)))

    compare(script, device)


def test_distributed_data_parallel(device, engine, one_rank):
    def script(run):
        net, optimizer = run.prepare(Net(unused=nn.Linear(2, 2)))
        wrapped = nn.parallel.DistributedDataParallel(net, find_unused_parameters=True, gradient_as_bucket_view=True)
        assert not run.fast or amp.speed_up(wrapped) is wrapped
        for _ in range(7):
            optimizer.zero_grad()
            run.backward(size(wrapped(run.batch())), optimizer)
            optimizer.step()

    compare(script, device, "O2")
    assert engine.counts["backward"] >= 4
