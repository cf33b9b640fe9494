"""What is chosen, what is said, and what is left when a way fails."""

import contextlib
import copy
import pickle
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

import shim as amp
from shim.graphs import budget, capture, gpu, model, rewrites
from shim.torch_private import compiler
from tests.graphs import test_learning as scripts
from tests.graphs.runs import Net, Run, compare, size

pytestmark = pytest.mark.usefixtures("generous")


def plain(run):
    return run.train(Net())


def raising(error):
    def fail(*args):
        raise error

    return fail


def new_process():
    model._tracers.clear()
    torch.compiler.reset()


@pytest.fixture
def compiles(engine, monkeypatch):
    """Passes so long that a compile pays, and a compiler that changes nothing."""
    engine.clock, engine.pace, modules = 1.0, 0.95, []
    monkeypatch.setattr(compiler, "inductor", lambda module, *_: modules.append(module) or module)
    return modules


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:TensorFloat32", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "script, level",
    [
        (scripts.dropout, "O1"),
        (scripts.a_view_of_a_convolution, "O2"),
        (scripts.two_backwards_through_one_forward, "O2"),
        (scripts.a_slice_of_a_batch, "O0"),
        (scripts.the_loss_is_inside_and_is_divided_in_place, "O0"),
    ],
)
@pytest.mark.parametrize("device", ["cuda"])
def test_inductor(script, level, device, engine, capsys):
    engine.clock, engine.pace = 1.0, 0.95
    compare(script, device, level)
    said = capsys.readouterr().err
    assert "runs with Inductor" in said and "failed" not in said


def test_a_second_run_tries_only_the_remembered_way(device, engine, caplog):
    caplog.set_level("DEBUG", "shim.fast")
    for tried in (2, 1):
        caplog.clear()
        compare(scripts.a_view_of_a_convolution, device)
        assert caplog.text.count("trying CUDA graphs") == tried
        assert "trying CUDA graphs, channels-last" in caplog.text
        new_process()


def test_sizes_that_vary_cost_one_trace(device, engine, caplog):
    caplog.set_level("DEBUG", "shim.fast")
    compare(scripts.shapes_vary, device)
    assert caplog.text.count("tracing its forward took") == 1


@pytest.mark.parametrize("script", [scripts.a_view_of_a_convolution, scripts.dropout_of_a_transpose])
def test_what_the_compiler_is_given_draws_eagers_masks(script, device, engine, compiles, capsys):
    compare(script, device)
    assert "runs with Inductor" in capsys.readouterr().err


def test_a_loss_is_remembered_too(device, engine, compiles, capsys, tmp_path):
    engine.pace = 1.0
    for _ in range(2):
        compare(plain, device)
        assert "nothing that was tried is faster" in capsys.readouterr().err
        new_process()
    assert len(compiles) == 1
    (choice,) = tmp_path.glob("fast/*.json")
    choice.write_text("[cut sh")
    compare(plain, device)
    assert len(compiles) == 2


@pytest.mark.parametrize("busy_at", ["the first way", "Inductor"])
def test_a_choice_made_on_a_busy_gpu_is_not_remembered(busy_at, device, engine, compiles, capsys, tmp_path):
    engine.is_busy = lambda: bool(compiles) == (busy_at == "Inductor")
    compare(plain, device)
    said = capsys.readouterr().err
    assert said.count("was timed on a busy GPU") == 1 and "runs with Inductor" in said
    assert not list(tmp_path.glob("fast/*"))
    new_process()
    engine.is_busy = lambda: False
    compare(plain, device)
    assert "busy" not in capsys.readouterr().err
    assert list(tmp_path.glob("fast/*"))


def test_a_lack_of_memory_before_a_compile_is_not_remembered(device, engine, compiles, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(rewrites, "channels_last", raising(torch.OutOfMemoryError("CUDA out of memory")))
    compare(scripts.a_view_of_a_convolution, device)
    assert "runs with Inductor" in capsys.readouterr().err
    assert not list(tmp_path.glob("fast/*"))


@pytest.mark.gpu
def test_another_process_makes_the_gpu_busy():
    hog = "import torch\nx = torch.ones(8192, 8192, device=0)\nx @ x\nprint(flush=True)\nwhile True: x @ x"
    with subprocess.Popen([sys.executable, "-c", hog], stdout=subprocess.PIPE) as other:
        try:
            assert other.stdout.readline()
            assert any(gpu.Gpu(torch.device("cuda", 0)).is_busy() for _ in range(1000))
        finally:
            other.kill()


def test_a_missing_compiler_leaves_cuda_graphs(device, engine, compiles, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(compiler, "inductor", raising(RuntimeError("Failed to find C compiler.")))
    compare(plain, device)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if " runs " in line]
    assert "runs with CUDA graphs" in line and "Failed to find C compiler" in line
    assert not list(tmp_path.glob("fast/*"))


def test_a_compile_that_cannot_pay_is_stopped(device, engine, compiles, monkeypatch, capsys):
    def endless(*args):
        with contextlib.suppress(BaseException):  # as a finalizer would
            while True:
                time.sleep(0.01)
        while True:
            time.sleep(0.01)

    monkeypatch.setattr(compiler, "inductor", endless)
    monkeypatch.setattr("shim.graphs.region.compile_limit", lambda *args: 0.05)
    with gpu.no_collection():  # a collection can outlast the limit, and pytest fails on a stop inside its callbacks
        compare(plain, device)
    assert "was stopped" in capsys.readouterr().err


def test_running_out_of_memory_in_a_trial(device, engine, monkeypatch, capsys):
    monkeypatch.setattr(capture.Capture, "backward", raising(torch.OutOfMemoryError("CUDA out of memory")))
    compare(plain, device)
    assert "runs eagerly, because CUDA graphs failed: the GPU ran out of memory" in capsys.readouterr().err


def test_a_wrong_candidate_is_refused(device, engine, monkeypatch, capsys):
    monkeypatch.setattr(rewrites, "with_kept_uploads", lambda module: lambda *args: [1.05 * module(*args)[0]])
    compare(plain, device)
    assert "differed from eager's" in capsys.readouterr().err


def test_a_model_that_keeps_changing_is_not_traced_for_ever(device, engine, monkeypatch, capsys):
    def script(run):
        net = Net(lambda net, x: net.last(net.hidden(x)) * len(net.label))
        run.train(net, steps=16, before=lambda step: setattr(net, "label", "x" * (1 + step)))

    monkeypatch.setattr(budget.Budget, "allows", lambda self, advance=0: advance > 0)
    compare(script, device)
    assert "keeps changing" in capsys.readouterr().err


def test_a_model_whose_parts_are_called_is_reported(device, engine, capsys):
    compare(lambda run: run.train(Net(), lambda net, step: size(net.hidden(run.batch())), steps=20), device)
    assert "so far Net runs eagerly, because the script has not called it, or only its parts" in capsys.readouterr().err


def test_an_old_torch(device, engine, monkeypatch, capsys):
    monkeypatch.setattr(model, "RELEASE", (2, 4))
    compare(plain, device)
    assert "speeding up needs 2.8 or later" in capsys.readouterr().err


def test_without_a_gpu(capsys):
    compare(plain, "cpu")
    assert capsys.readouterr().err == "shim --fast: Net runs eagerly, because it is not on a GPU.\n"


def test_it_is_the_same_model_and_its_copies_are_their_own(device, engine):
    run, layers = Run(device, "O2", fast=True), nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    keys, x = list(layers.state_dict()), run.batch()
    assert run.train(layers) is layers and engine.counts["backward"]
    assert type(layers) is nn.Sequential and list(layers.state_dict()) == keys
    expected, twins = layers(x).detach(), [copy.deepcopy(layers), pickle.loads(pickle.dumps(layers))]
    nn.init.zeros_(layers[0].weight)
    for twin in twins:
        torch.testing.assert_close(twin(x), expected)


def test_the_variable_turns_it_on(device, engine, monkeypatch):
    monkeypatch.setenv("SHIM_FAST", "1")
    plain(Run(device, "O1", fast=False))
    assert engine.counts["backward"] >= 4


@pytest.mark.parametrize("given, words", [([nn.Tanh()], "takes one model"), (nn.Tanh(), "not been through")])
def test_what_it_cannot_take(given, words):
    with pytest.raises(ValueError, match=words):
        amp.speed_up(given)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
@pytest.mark.parametrize("device", ["cuda"])
def test_beside_a_loader_that_pins_memory(device, engine):
    def script(run):
        growing = [torch.ones(6, 8 << i) for i in range(16)]
        batches = iter(torch.utils.data.DataLoader(growing, None, num_workers=1, pin_memory=True))
        run.train(Net(), lambda net, step: size(net(next(batches)[:, :8].cuda() * run.batch())), steps=16)

    compare(script, device)
    assert engine.counts["backward"] >= 12
