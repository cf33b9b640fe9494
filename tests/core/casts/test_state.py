from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shim as amp
from shim.core import casts
from shim.torch_private import versions


def product(x):
    return (x @ x).dtype


def in_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def test_suspension_nests_and_survives_exceptions(on, single, half):
    with casts.suspended():
        with pytest.raises(KeyError), casts.suspended():
            raise KeyError
        assert product(single) == torch.float32
        assert half.std().dtype == torch.float16
    assert product(single) == torch.float16


def test_resumed_undoes_the_innermost_suspension_only(on, single):
    with casts.suspended():
        with pytest.raises(KeyError), casts.resumed():
            assert product(single) == torch.float16
            raise KeyError
        with casts.suspended(), casts.resumed():
            assert product(single) == torch.float32
        assert product(single) == torch.float32
    with casts.resumed():
        assert product(single) == torch.float16


def test_enabling_inside_a_suspension_waits_for_its_end(device, single):
    with casts.suspended():
        casts.enable([device], torch.float16)
        assert product(single) == torch.float32
    assert product(single) == torch.float16


def test_disabling_inside_a_suspension_lasts(on, single):
    with casts.suspended():
        casts.disable()
    assert product(single) == torch.float32
    assert torch.is_autocast_cache_enabled()


def test_a_users_autocast_is_respected(device, single):
    model = amp.initialize(nn.Linear(4, 4).to(device), opt_level="O1", verbosity=0)
    with torch.autocast(device, enabled=False), pytest.warns(UserWarning, match="runs in float32") as caught:
        assert model(single).dtype == model(single).dtype == product(single) == torch.float32
    assert len(caught) == 1
    with torch.autocast(device, torch.bfloat16):
        assert model(single).dtype == product(single) == torch.bfloat16
    with amp.disable_casts():
        assert model(single).dtype == torch.float32
        with torch.autocast(device, torch.float16):
            assert product(single) == torch.float16
    assert product(single) == torch.float16


def test_without_casts_a_suspension_leaves_a_users_autocast_alone(device, single):
    with torch.autocast(device, torch.bfloat16), casts.suspended():
        assert product(single) == torch.bfloat16


def test_each_model_keeps_its_level_in_any_thread(device, single):
    class Inside(nn.Linear):
        def forward(self, x):
            return super().forward(x).softmax(0).dtype, product(single)

    half, brain, full = torch.float16, torch.bfloat16, torch.float32
    want = {"O0": (full, full), "O2": (half, full), "O1": (full, half), "O4": (full, brain), "O3": (half, full)}
    models = {level: amp.initialize(Inside(4, 4).to(device), opt_level=level, verbosity=0) for level in want}
    assert {level: model(single) for level, model in models.items()} == want
    assert {level: in_thread(model, single) for level, model in models.items()} == want


def test_a_thread_is_left_as_it_was_found(device, single):
    model = amp.initialize(nn.Linear(4, 4).to(device), opt_level="O1", verbosity=0)

    def work():
        with amp.disable_casts():
            off = model(single).dtype
        return off, model(single).dtype, product(single)

    assert in_thread(work) == (torch.float32, torch.float16, torch.float32)


def test_a_changed_weight_shows_in_the_next_forward(device, single):
    model = amp.initialize(nn.Linear(4, 4, bias=False).to(device), opt_level="O1", verbosity=0)
    for layer in (model, nn.Linear(4, 4, bias=False).to(device)):
        before = layer(single)
        layer.weight.data.neg_()
        assert torch.equal(layer(single), -before)


class Loop(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            super().forward(x)
        for _ in range(3):
            x = super().forward(x)
        return x


def test_a_weight_used_in_a_loop_is_cast_once_and_gets_its_gradient(device, single):
    model = Loop(4, 4).to(device)
    (want,) = torch.autograd.grad(model(single).sum(), model.weight)
    amp.initialize(model, opt_level="O1", verbosity=0)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        loss = model(single[:3]).sum() + model(single[3:]).sum()
    copies = 2 if versions.AUTOCAST_CACHE_IS_SAFE else 4  # one a forward, or else one for each use that is saved
    assert len({t.data_ptr() for t in saved if t.shape == (4, 4)}) == copies
    torch.testing.assert_close(torch.autograd.grad(loss, model.weight)[0], want, rtol=1e-2, atol=1e-2)


def test_a_step_inside_forward_shows_at_once(device, single):
    class Stepping(nn.Linear):
        def forward(self, x):
            before = super().forward(x)
            with casts.suspended():
                self.weight.data.neg_()
            return before + super().forward(x)

    model = amp.initialize(Stepping(4, 4, bias=False).to(device), opt_level="O1", verbosity=0)
    assert not model(single).any()


@pytest.mark.parametrize("reentrant", [True, False])
def test_float32_that_was_asked_for_gets_no_warning(device, single, reentrant):
    class Outer(nn.Module):
        def forward(self, x):
            with torch.autocast(device, enabled=False):
                return inner(x)

    inner, outer = amp.initialize([nn.Linear(4, 4).to(device), Outer()], opt_level="O1", verbosity=0)
    assert outer(single).dtype == torch.float32
    with amp.disable_casts():
        output = checkpoint(inner, single.requires_grad_(), use_reentrant=reentrant)
    output.sum().backward()
    assert output.dtype == torch.float32


def test_a_model_initialized_in_inference_mode_casts_without_a_warning(device, single):
    model = nn.Linear(4, 4).to(device)
    with torch.inference_mode():
        amp.initialize(model, opt_level="O1", verbosity=0)
    assert model(single).dtype == torch.float16
