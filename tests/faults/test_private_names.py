"""Apex's private names, used as public training scripts use them."""

import pytest
import torch
import torch.nn.functional as F

import shim as amp
from shim import _amp_state, amp_C
from shim.multi_tensor_apply import multi_tensor_applier
from tests.faults.runs import SCALE, Run, adamw, assert_same, snapshot, steep

pytestmark = pytest.mark.parametrize("level", ["O2"])


def test_the_state_object_and_its_options(run):
    from shim._amp_state import _amp_state as from_the_module

    assert from_the_module is _amp_state is amp._amp_state and not hasattr(_amp_state, "opt_properties")
    run.setup()
    expected = dict(enabled=True, opt_level="O2", cast_model_type=torch.float16, patch_torch_functions=False)
    expected.update(keep_batchnorm_fp32=True, master_weights=True, loss_scale="dynamic")
    assert _amp_state.opt_properties.options == expected
    assert {name: getattr(_amp_state.opt_properties, name) for name in expected} == expected
    assert _amp_state.verbosity == 0
    assert {"initialize", "scale_loss", "state_dict", "load_state_dict", "__path__"} <= vars(amp).keys()


def test_casting_a_batch_as_lightning_does(run):
    run.setup()
    dtype = _amp_state.opt_properties.options["cast_model_type"]
    batch = amp._initialize.applier({"x": [run.random(0, 2)], "name": "a"}, lambda tensor: tensor.to(dtype))
    assert_same(batch, {"x": [run.random(0, 2).half()], "name": "a"})


def test_setting_the_scale_and_its_window(like_float32):
    def script(run):
        model, optimizer = run.setup()
        if not run.plain:
            scaler = _amp_state.loss_scalers[0]
            scaler._loss_scale, scaler._scale_seq_len, scaler._unskipped = 2**4, 3, 1
        run.train(model, optimizer)
        assert run.plain or (scaler.loss_scale(), scaler._loss_scale, scaler._unskipped) == (32.0, 32.0, 1)
        return run.moved(model)

    like_float32(script)


def test_seeing_a_skip_before_the_step(run):
    model, optimizer = run.setup()
    for spoil, overflow in [(steep, True), (torch.clone, False)]:
        optimizer.zero_grad()
        run.backward(spoil(run.loss(model)), optimizer)
        assert optimizer._amp_stash.already_patched is _amp_state.loss_scalers[0]._has_overflow is overflow
        optimizer.step()
        assert optimizer._amp_stash.already_patched is False


def test_berts_own_overflow_check(like_float32):
    def bert_step(run, model, optimizer, flag):
        scaler, grads = _amp_state.loss_scalers[0], [p.grad for p in amp.master_params(optimizer)]
        halves = [torch.empty_like(grad, dtype=torch.float16) for grad in grads]
        flag.zero_()
        multi_tensor_applier(amp_C.multi_tensor_scale, flag, [grads, halves], scaler.loss_scale())
        multi_tensor_applier(amp_C.multi_tensor_scale, flag, [halves, grads], 1 / scaler.loss_scale())
        own, scaler._overflow_buf = scaler._overflow_buf, flag
        overflow = scaler.update_scale()
        scaler._overflow_buf = own
        if not overflow:
            optimizer.step()
        for param in [*model.parameters(), *(optimizer._amp_stash.all_fp32_from_fp16_params if overflow else ())]:
            param.grad = None

    def script(run):
        model, optimizer = run.setup()
        if run.plain:
            run.train(model, optimizer, [0, 2])
            return run.moved(model)
        flag = torch.zeros(1, dtype=torch.int32, device=run.device)
        for batch in range(3):
            loss = run.loss(model, batch)
            run.backward(steep(loss) if batch == 1 else loss, optimizer, delay_overflow_check=True)
            bert_step(run, model, optimizer, flag)
        assert amp.state_dict() == {"loss_scaler0": {"loss_scale": SCALE / 2, "unskipped": 1}}
        return run.moved(model)

    like_float32(script)


def test_berts_resume_from_saved_masters(run):
    model, optimizer = run.setup(adamw)
    run.train(model, optimizer)
    halves = {name: value.half() for name, value in model.state_dict().items()}
    state, masters = snapshot(optimizer), [master.detach().clone() for master in amp.master_params(optimizer)]
    run.train(model, optimizer)

    resumed = run.model(seed=1)
    resumed.load_state_dict(halves)
    its_optimizer = adamw(resumed.parameters())
    run.initialize(resumed, its_optimizer)
    its_optimizer._lazy_init_maybe_master_weights()
    its_optimizer._amp_stash.lazy_init_called = True
    its_optimizer.load_state_dict(state)
    for master, saved in zip(amp.master_params(its_optimizer), masters, strict=True):
        master.data.copy_(saved.data)
    run.train(resumed, its_optimizer)
    assert_same(resumed.state_dict(), model.state_dict())


def test_editing_masters_and_copying_them_down(run):
    model, optimizer = run.setup()
    optimizer._amp_lazy_init()
    stash = optimizer._amp_stash
    assert list(map(id, stash.all_fp16_params)) == list(map(id, model.parameters()))
    for master in stash.all_fp32_from_fp16_params:
        master.data.mul_(0.5)
    optimizer._master_params_to_model_params()
    assert_same(list(model.parameters()), [(0.5 * start).half() for start in model.start.values()])


def test_allowing_a_half_model_and_overriding_refusals(run):
    _amp_state.allow_incoming_model_not_fp32 = True
    model, optimizer = run.setup(build=lambda: torch.nn.Linear(6, 3).half())
    assert_same(list(amp.master_params(optimizer)), [start.float() for start in model.start.values()])
    _amp_state.allow_incoming_model_not_fp32, _amp_state.hard_override = False, True
    with pytest.warns(UserWarning, match="torch.float16"):
        run.initialize(run.model().half())


def test_tacotron_moves_softmax_to_the_half_list(level, device, monkeypatch):
    lists = amp.lists.functional_overrides
    monkeypatch.setattr(lists, "FP32_FUNCS", [name for name in lists.FP32_FUNCS if name != "softmax"])
    monkeypatch.setattr(lists, "FP16_FUNCS", [*lists.FP16_FUNCS, "softmax"])
    run = Run("O1", device)
    run.setup()
    assert F.softmax(run.random(0, 4), dim=0).dtype == torch.float16
    _amp_state.handle._deactivate()
    assert F.softmax(run.random(0, 4), dim=0).dtype == torch.float32
