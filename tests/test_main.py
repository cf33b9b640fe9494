import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import shim
from shim import __main__ as cli

# Started from here, `python -m shim` finds the package whether it is installed or not. Its children don't.
ROOT = Path(shim.__file__).parent.parent


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, capture_output=True, text=True, timeout=300)


@pytest.fixture
def main(monkeypatch):
    """Calls the command line in this process, and returns the command that it would become."""

    def call(*words, interpreter=("-m", "shim")):
        commands = []
        monkeypatch.setattr(os, "environ", {})
        monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
        monkeypatch.setattr(sys, "argv", [cli.__file__, *words])
        monkeypatch.setattr(sys, "orig_argv", ["python", *interpreter, *words])
        monkeypatch.setattr(cli, "_become", commands.append)
        cli.main()
        return commands[0][1:] if commands else None

    return call


def test_info_describes_the_kernels(main, capsys):
    main("info")
    assert capsys.readouterr().out == shim.kernels.describe() + "\n"


@pytest.mark.parametrize(
    "command",
    [
        ["train.py"],
        ["train.py", "--opt-level", "O1", "--diagnose", "-h", "-m", "x", "--opt", "--", "a b", ""],
        ["-m", "package.train", "--opt-level=O1", "--", "-m"],
    ],
)
def test_everything_after_the_script_is_the_scripts(main, command):
    assert main("run", *command) == command
    assert list(os.environ) == ["PYTHONPATH"]


def test_options_reach_initialize_through_the_environment(main):
    assert main("run", "--opt-level", "O5", "--diagnose", "train.py") == ["train.py"]
    assert (os.environ["SHIM_OPT_LEVEL"], os.environ["SHIM_DIAGNOSE"]) == ("O5", "1")


@pytest.mark.parametrize(
    ("interpreter", "kept"),
    [
        (["-mshim"], []),
        (["-um", "shim"], ["-u"]),
        (["-u", "-W", "error", "-m", "shim"], ["-u", "-W", "error"]),
        (["-X", "dev", "-OBmshim"], ["-X", "dev", "-OB"]),
        (["shim/__main__.py"], []),
    ],
)
def test_interpreter_options_carry_over(main, interpreter, kept):
    assert main("run", "train.py", "shim", interpreter=interpreter) == [*kept, "train.py", "shim"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run", "--opt-level", "01", "train.py"], "not the number zero: write 'O1'"),
        (["run", "--opt-level", "O9", "train.py"], "'O9'. The choices are O0, O1"),
        (["run"], "name a script"),
        (["run", "-m"], "name a script"),
        (["train.py"], "invalid choice"),
    ],
)
def test_bad_usage_is_explained_and_runs_nothing(main, capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(*words)
    assert message in capsys.readouterr().err
    assert not os.environ


def test_an_interpreter_that_would_ignore_the_alias_is_refused():
    result = python("-E", "-m", "shim", "run", "train.py")
    assert result.returncode == 2
    assert "can't start under python -E" in result.stderr


def test_output_status_and_traceback_are_those_of_plain_python(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import sys\n"
        "print(__name__, __file__, sys.argv, sys.path, 'torch' in sys.modules)\n"
        "def fail(): raise KeyError('mine')\n"
        "fail()\n"
    )
    plain, ours = python(script, "--lr", 1), python("-m", "shim", "run", script, "--lr", 1)
    assert "KeyError: 'mine'" in plain.stderr
    assert (ours.returncode, ours.stdout, ours.stderr) == (plain.returncode, plain.stdout, plain.stderr)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no exec and no POSIX signals")
def test_signals_reach_the_script_and_its_death_is_the_commands(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import signal, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('handled', flush=True))\n"
        "print('ready', flush=True)\n"
        "for _ in range(1200): time.sleep(0.1)\n"
    )
    command = [sys.executable, "-m", "shim", "run", script]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "handled\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


APEX_SCRIPT = """
import json, multiprocessing, sys

def train(report):
    import torch
    from apex import amp

    model = torch.nn.Linear(2, 1)
    model, optimizer = amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), opt_level="O2", verbosity=0)
    before = model.bias.item()
    with amp.scale_loss(model(torch.ones(1, 2)).sum(), optimizer) as loss:
        loss.backward()
    optimizer.step()
    with open(report, "w") as file:
        json.dump([amp.__name__, str(model.weight.dtype), before - model.bias.item()], file)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=train, args=sys.argv[1:])
    worker.start()
    worker.join()
    sys.exit(worker.exitcode)
"""


def test_a_process_spawned_under_torchrun_trains_at_the_overriding_level(tmp_path):
    script, report = tmp_path / "train.py", tmp_path / "report.json"
    script.write_text(APEX_SCRIPT)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1"]
    result = python("-m", "shim", "run", "--opt-level", "O5", *torchrun, script, report)
    assert result.returncode == 0, result.stderr
    assert json.loads(report.read_text()) == ["shim", "torch.bfloat16", pytest.approx(0.1, abs=0.005)]
