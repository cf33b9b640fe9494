"""A bad argument gets an error that echoes it and gives the choices, before anything has changed."""

import math
import re

import pytest
import torch

import shim as amp
from tests.faults.runs import Run, assert_same, sgd, snapshot

LEVELS = "O0, O1, O2, O3, O4, O5"
OPTIONS = [
    ("opt_level", "01", f"{LEVELS}.*zero"),
    ("opt_level", "o1", f"{LEVELS}.*'O1'"),
    *(("opt_level", value, LEVELS) for value in ("O6", "", 1, None, ["O1"])),
    *(("loss_scale", v, "'dynamic' or a positive") for v in (0, -1.0, math.nan, math.inf, 1e60, "0", "nan", "Dynamic")),
    *((name, v, "positive") for name in ("min_loss_scale", "max_loss_scale") for v in (0, -1, math.nan, "high")),
    ("min_loss_scale", 2.0**30, "above max_loss_scale"),
    *(("num_losses", value, "integer from 1") for value in (0, -1, 1.5, None)),
    ("keep_batchnorm_fp32", "yes", "True, False"),
    ("master_weights", 2, "True, False"),
    ("patch_torch_functions", "on", "True, False"),
    ("cast_model_type", torch.int8, "torch.float16"),
    ("cast_model_outputs", "float32", "torch.float32"),
    ("verbosity", "loud", "integer"),
]


@pytest.fixture
def run(device):
    return Run("O2", device)


def assert_untouched(run, model, optimizer):
    assert_same(dict(model.named_parameters()), model.start)
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    assert model(run.random(0, 2, 6)).dtype == model[0](run.random(0, 2, 6)).dtype == torch.float32
    assert not hasattr(optimizer, "_amp_stash") and not hasattr(amp._amp_state, "opt_properties")


@pytest.mark.parametrize(("name", "value", "choices"), OPTIONS, ids=[f"{n}={v!r}" for n, v, _ in OPTIONS])
def test_a_bad_option(name, value, choices, run):
    model, optimizer = Run(None, run.device).setup()
    with pytest.raises(RuntimeError, match=f"{re.escape(repr(value))}.*{choices}"):
        run.initialize(model, optimizer, **{name: value})
    assert_untouched(run, model, optimizer)


@pytest.mark.parametrize(
    "option", [{"cast_model_type": torch.float16}, {"keep_batchnorm_fp32": True}, {"master_weights": True}], ids=str
)
@pytest.mark.parametrize("level", ["O1", "O4"])
def test_an_option_that_makes_no_sense_with_casts(level, option, run):
    model, optimizer = Run(None, run.device).setup()
    with pytest.raises(RuntimeError, match=f"{next(iter(option))}=.*{level}.*O2"):
        run.initialize(model, optimizer, opt_level=level, **option)
    assert_untouched(run, model, optimizer)


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_one_bad_member_of_a_list_leaves_the_others_alone(level, run):
    model, optimizer = Run(None, run.device).setup()
    for models, optimizers, error, message in [
        ([model, run.model().half()], optimizer, RuntimeError, r"0\.weight with type torch\.float16"),
        ([model, "net"], optimizer, TypeError, "nn.Module.*not str"),
        (model, [optimizer, torch.optim.SGD], TypeError, "optimizer.*not type"),
        (optimizer, model, TypeError, "nn.Module.*not SGD"),
    ]:
        with pytest.raises(error, match=message):
            amp.initialize(models, optimizers, opt_level=level)
        assert_untouched(run, model, optimizer)


CALLS = {
    "scale_loss": lambda run, model, optimizer, **options: run.backward(run.loss(model), optimizer, **options),
    "grad": lambda run, model, optimizer, **options: amp.grad(run.loss(model), model[0].weight, optimizer, **options),
    "status": lambda run, model, optimizer, **options: amp.status(optimizer, **options),
    "clip_grad_norm_": lambda run, model, optimizer: amp.clip_grad_norm_(optimizer, 0.1),
    "weights_to_masters": lambda run, model, optimizer: amp.weights_to_masters(optimizer),
    "masters_to_weights": lambda run, model, optimizer: amp.masters_to_weights(optimizer),
}


@pytest.fixture
def mid_step(run):
    """A model with gradients waiting. Afterwards, nothing may have changed."""
    model, optimizer = run.setup(num_losses=2)
    run.backward(run.loss(model), optimizer)
    before = [snapshot(model), run.grads(optimizer), amp.state_dict()]
    yield model, optimizer
    assert_same([model.state_dict(), run.grads(optimizer), amp.state_dict()], before)
    optimizer.step()
    assert amp.status(optimizer).steps_taken == 1


@pytest.mark.parametrize("loss_id", [2, -1, 0.5, "0", None])
@pytest.mark.parametrize("call", ["scale_loss", "grad", "status"])
def test_a_loss_id_out_of_range(call, loss_id, run, mid_step):
    with pytest.raises(RuntimeError, match=f"loss_id={loss_id!r}.*0, 1.*num_losses=2"):
        CALLS[call](run, *mid_step, loss_id=loss_id)


@pytest.mark.parametrize("call", CALLS)
def test_an_optimizer_that_was_never_initialized(call, run, mid_step):
    model, optimizer = mid_step
    stranger = torch.optim.Adam(model.parameters())
    with pytest.raises(RuntimeError, match=rf"amp\.{call} got a.* Adam that was never initialized.*amp\.initialize"):
        CALLS[call](run, model, stranger if call == "status" else [optimizer, stranger])


@pytest.mark.parametrize("call", CALLS)
def test_a_call_before_initialize(call, run):
    model = run.model()
    with pytest.raises(RuntimeError, match=rf"amp\.{call} was called before amp\.initialize"):
        CALLS[call](run, model, sgd(model.parameters()))


def test_a_loss_that_is_no_tensor_or_goes_nowhere(run, mid_step):
    model, optimizer = mid_step
    with pytest.raises(TypeError, match="tensor, not float"):
        run.backward(1.5, optimizer)
    with pytest.raises(RuntimeError, match="no optimizer and no model"):
        run.backward(run.loss(model), [])


@pytest.mark.parametrize("max_norm", [-1.0, math.nan])
def test_a_bad_clipping_norm(max_norm, mid_step):
    with pytest.raises(RuntimeError, match=f"max_norm={max_norm}.*not negative"):
        amp.clip_grad_norm_(mid_step[1], max_norm)


GOOD = {"loss_scale": 4.0, "unskipped": 7}
STATES = {
    "truncated": ({"loss_scale": 4.0}, "'loss_scale': 4.0.*'unskipped'"),
    "empty": (None, "None.*'loss_scale' and 'unskipped'"),
    "zero": ({**GOOD, "loss_scale": 0.0}, "loss_scale=0.0.*positive"),
    "nan": ({**GOOD, "loss_scale": math.nan}, "loss_scale=nan.*positive"),
    "negative count": ({**GOOD, "unskipped": -1}, "unskipped=-1.*integer from 0"),
}


@pytest.mark.parametrize(("entry", "message"), STATES.values(), ids=STATES)
def test_a_damaged_scaler_state_loads_no_part_of_itself(entry, message, mid_step):
    with pytest.raises(RuntimeError, match=f"loss_scaler1.*{message}"):
        amp.load_state_dict({"loss_scaler0": GOOD, "loss_scaler1": entry})


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"scale": 65536.0, "growth_factor": 2.0}, "'scale'.*'loss_scaler0'"),
        ({"loss_scaler0": GOOD, "epoch": 3}, "'epoch'.*'loss_scaler0'"),
        (None, r"None.*amp\.state_dict\(\)"),
    ],
    ids=["GradScaler's", "extra key", "None"],
)
def test_a_foreign_scaler_state(state, message, mid_step):
    with pytest.raises(RuntimeError, match=message):
        amp.load_state_dict(state)


def test_a_state_with_another_count_of_scalers_warns_and_loads_those_it_has(run):
    run.setup(num_losses=2)
    with pytest.warns(UserWarning, match="1 loss scaler.*num_losses=2"):
        amp.load_state_dict({"loss_scaler0": GOOD})
    assert amp.state_dict() == {"loss_scaler0": GOOD, "loss_scaler1": {"loss_scale": 1024.0, "unskipped": 0}}
