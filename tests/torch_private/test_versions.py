"""Each fallback does on this torch what the newest does. `nox -s "torch(oldest)"` takes their other branches."""

import functools
import subprocess
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shim as amp
from shim import torch_private
from shim.core.replacing import replace
from shim.normalization import FusedRMSNorm
from shim.torch_private import versions


@pytest.mark.parametrize("batch_first", [False, True])
def test_an_lstm_trains_at_o4_on_any_cpu(batch_first):
    """Takes the fallback where oneDNN lacks bfloat16, as with ONEDNN_MAX_CPU_ISA=AVX2."""

    def results():
        output, state = model(x)
        return output, *state, *torch.autograd.grad(output.float().sum(), list(model.parameters()))

    torch.manual_seed(0)
    model, x = nn.LSTM(4, 6, 2, batch_first=batch_first, bidirectional=True), torch.randn(5, 3, 4)
    expected = results()
    amp.initialize(model, opt_level="O4", verbosity=0)
    found = results()
    assert found[0].dtype is torch.bfloat16
    for got, wanted in zip(found, expected, strict=True):
        assert got.shape == wanted.shape and (got - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("batch_first", [False, True])
def test_a_packed_lstm_gives_what_the_plain_one_does(batch_first):
    model, x = nn.LSTM(4, 6, 2, batch_first=batch_first, bidirectional=True), torch.randn(5, 3, 4)
    state = list(torch.randn(2, 4, 5 if batch_first else 3, 6))
    arguments = (x, state, list(model.parameters()), True, 2, 0.0, True, True, batch_first)
    torch.testing.assert_close(versions._packed_lstm(*arguments), torch.lstm(*arguments))


def test_a_backward_notices_a_write():
    written = [torch.ones(2, requires_grad=True) for _ in range(2)]
    results = [tensor.square().sum() for tensor in written]
    with torch.inference_mode():
        uncounted = torch.ones(2)
    versions.increment_versions([uncounted, *written])
    for result in results:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.backward()


def test_the_first_rank_is_that_of_the_group(monkeypatch):
    sent = []
    monkeypatch.setattr(dist, "get_global_rank", lambda group, rank: group[rank])
    monkeypatch.setattr(dist, "broadcast", lambda *arguments: sent.append(arguments))
    versions.broadcast_from_first("tensor", [2, 3])
    versions.broadcast_from_first("tensor", None)
    assert sent == [("tensor", 2, [2, 3]), ("tensor", 0, None)]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_decay_is_read_as_the_optimizer_applies_it(kind):
    weight = nn.Parameter(torch.ones(()))
    optimizer = kind([weight], lr=0.5, weight_decay=0.25)
    weight.grad = torch.zeros(())
    optimizer.step()
    assert weight.item() == pytest.approx(
        0.875 if versions.decouples_decay(optimizer, *optimizer.param_groups) else 0.5
    )


def test_state_of_another_dtype_is_loaded_without_a_warning():
    optimizer = amp.optimizers.FusedSGD([weight := nn.Parameter(torch.ones(()))], 0.1, momentum=0.9)
    state = {0: {"momentum_buffer": torch.ones((), dtype=torch.float16)}}
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    assert optimizer.state[weight]["momentum_buffer"].dtype is torch.float32


def test_the_accelerator_is_one_that_works():
    assert versions.accelerator_type() == ("cuda" if torch.cuda.is_available() else None)


def test_the_values_behind_nested_transforms():
    seen, x = [], torch.arange(3.0)
    torch.vmap(torch.func.grad(lambda value: seen.append(versions.unwrapped(value)) or value))(x)
    assert [tensor.tolist() for tensor in seen] == [[0, 1, 2]]


def test_skipped_code_and_what_it_calls_are_not_compiled():
    graphs = []

    def below(x):
        return x.cos()

    @versions.skip_when_compiling
    def skipped(x):
        return below(x.sin())

    apply = torch.compiler.disable(lambda function, x: function(x), recursive=False)
    compiled = torch.compile(lambda function, x: apply(function, x), backend=lambda g, _: graphs.append(g) or g)
    x = torch.ones(2)
    assert torch.equal(compiled(skipped, x), x.sin().cos()) and not graphs
    assert torch.equal(compiled(below, x), x.cos()) and graphs


def test_a_scheduler_is_seen_through():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(()))], 0.1)
    assert versions.under_scheduler(optimizer.step) is None
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert versions.under_scheduler(optimizer.step) is torch.optim.SGD.step


class Peeking(nn.Linear):
    def forward(self, x):
        with torch.no_grad():
            super().forward(x)
        return super().forward(x)


def test_a_weight_that_was_first_used_under_no_grad_gets_its_gradient(device):
    model = amp.initialize(Peeking(2, 1).to(device), opt_level="O1", verbosity=0)
    model(torch.ones(1, 2, device=device, requires_grad=True)).sum().backward()
    assert model.weight.grad.tolist() == [[1, 1]]


@pytest.mark.parametrize("affine", [True, False])
def test_rms_norm_squares_in_float32(device, affine):
    layer = FusedRMSNorm(4, elementwise_affine=affine).to(device, torch.float16)
    assert layer(torch.full((1, 4), 1000.0, dtype=torch.float16, device=device)).tolist() == [[1] * 4]


def test_wrappers_of_a_function_that_dynamo_has_marked_are_not_dropped(device):
    marked = torch.compiler.disable(lambda x: x.dtype)
    casting, owner = amp.float_function(marked), SimpleNamespace(function=marked)
    amp.initialize(nn.Linear(1, 1).to(device), opt_level="O1", verbosity=0)
    half = torch.ones(1, dtype=torch.float16, device=device)
    assert torch.compiler.disable(casting)(half) is torch.float32
    with ExitStack() as undo:
        replace(undo, owner, "function", lambda original: lambda x: "replaced")
        assert torch.compiler.disable(owner.function)(half) == "replaced"


def test_a_step_that_dynamo_has_marked_is_still_taken_over(device):
    class Marked(torch.optim.SGD):
        step = torch.compiler.disable(functools.wraps(torch.optim.SGD.step)(lambda self: torch.optim.SGD.step(self)))

    model = nn.Linear(1, 1, bias=False).to(device)
    nn.init.ones_(model.weight)
    model, optimizer = amp.initialize(
        model, Marked(model.parameters(), 0.25), opt_level="O2", verbosity=0, loss_scale=8
    )
    with amp.scale_loss(model(torch.ones(1, 1, device=device)).sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    assert model.weight.item() == 0.75


def test_a_feature_says_which_torch_it_needs():
    torch_private.require(torch_private.RELEASE, "This")
    with pytest.raises(RuntimeError, match=r"That needs torch 99\.1 or later, and this is torch \d"):
        torch_private.require((99, 1), "That")


def test_apex_may_be_imported_before_torch():
    """The legacy rules then start in the middle of `import shim`."""
    command = [sys.executable, "-m", "shim", "run", sys.executable, "-c", "from apex import amp; print(amp.__name__)"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "shim\n", done.stderr


def test_an_error_that_is_not_torchs_is_left_as_it_is():
    with pytest.raises(ImportError, match="absent_library"), torch_private.importing("shim"):
        import absent_library  # noqa: F401


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("torch.__version__ = '2.3.1'", "needs torch 2.4 or later, and this is torch 2.3.1"),
        ("del torch.autograd.function.BackwardCFunction", "lacks a private name that it uses (module"),
    ],
    ids=["too old", "too new"],
)
def test_a_torch_that_wont_do_is_explained_at_import_and_refused_at_first_use(change, words):
    script = f"""
import torch
{change}
import shim
try:
    shim.initialize
except RuntimeError as error:
    print(error)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert words in done.stdout and "pip install" in done.stdout
    assert done.stderr.endswith(done.stdout) and "Traceback" not in done.stderr
