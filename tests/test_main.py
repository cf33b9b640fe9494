import json
import os
import shlex
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import shim
from shim import __main__ as cli
from shim.core import policy
from shim.launch import flags

# Started from here, `python -m shim` finds the package whether it is installed or not. Its children don't.
ROOT = Path(shim.__file__).parent.parent
ALWAYS_SET = ("PATH", "PYTHONPATH", "SHIM_STARTUP")
posix = pytest.mark.skipif(os.name == "nt", reason="Windows has no exec, POSIX signals or bash")


def python(*words):
    return subprocess.run([sys.executable, *map(str, words)], cwd=ROOT, capture_output=True, text=True, timeout=300)


def write(path, text, mode=0o644):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text.encode())
    path.chmod(mode)
    return path


@pytest.fixture
def main(monkeypatch, tmp_path):
    """Calls the command line in this process, beside a train.py, and returns the launch that it would become."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "train.py", "")
    for name in ("bash", "zsh", "env", "trainer", "python3.9"):
        write(tmp_path / "bin" / name, "", 0o755)

    def call(*words, interpreter=("-m", "shim"), inherited=()):
        launches = []
        monkeypatch.setattr(os, "environ", {"PATH": "bin", **dict(inherited)})
        monkeypatch.setattr(sys, "executable", "bin/python")
        monkeypatch.setattr(sys, "argv", [cli.__file__, *words])
        monkeypatch.setattr(sys, "orig_argv", ["python", *interpreter, *words])
        monkeypatch.setattr(cli, "_become", lambda launch, watched: launches.append(launch))
        cli.main()
        return launches[0] if launches else None

    return call


def variables(launch):
    return {name: value for name, value in launch.environment.items() if name not in ALWAYS_SET}


def test_info_describes_the_kernels(main, capsys):
    main("info")
    assert capsys.readouterr().out == shim.kernels.describe() + "\n"


def test_the_launcher_knows_the_policys_levels():
    assert tuple(policy.LEVELS) == flags.LEVELS


@pytest.mark.parametrize(
    "command",
    [
        ["train.py"],
        ["train.py", "--opt-level", "O1", "--diagnose", "-h", "-m", "x", "--opt", "--", "a b", "", "A=1", "-I"],
        ["-m", "package.train", "--opt-level=O1", "--", "-m"],
        ["-"],
    ],
)
def test_everything_after_the_script_is_the_scripts(main, command):
    launch = main("run", *command)
    assert (launch.command, variables(launch)) == (["bin/python", *command], {})


@posix
@pytest.mark.parametrize(
    ("files", "words", "command"),
    [
        ({}, "trainer --fast", "bin/trainer --fast"),
        ({}, "-- bash -c 'python -I x'", "bin/bash -c 'python -I x'"),
        (
            {},
            "python3.9 -W ignore::ImportWarning -u train.py -I",
            "bin/python3.9 -W ignore::ImportWarning -u train.py -I",
        ),
        ({"trainer/model.py": ""}, "trainer", "bin/trainer"),
        ({"trainer/__main__.py": ""}, "trainer", "bin/python trainer"),
        ({"trainer": "print(1)"}, "trainer", "bin/python trainer"),
        ({"go": "#!/usr/bin/env python2\n"}, "./go", "bin/python ./go"),
        ({"go.sh": "python train.py"}, "go.sh 1", "bin/bash go.sh 1"),
        ({"go.sh": "\ufeff#!bin/zsh -e\r\n"}, "./go.sh", "bin/zsh -e ./go.sh"),
        ({"go": "#! env bash\n"}, "go", "bin/env bash go"),
        ({"lr=1.py": ""}, "lr=1.py", "bin/python lr=1.py"),
    ],
)
def test_each_kind_of_command_gets_its_program(main, files, words, command):
    for name, text in files.items():
        write(Path(name), text)
    assert main("run", *shlex.split(words)).command == shlex.split(command)


@posix
def test_a_binary_runs_itself_and_an_archive_runs_in_python(main):
    write(Path("tool"), "\x7fELF\0", 0o755)
    with zipfile.ZipFile("app.pyz", "w") as archive:
        archive.writestr("__main__.py", "")
    assert main("run", "./tool").command == ["./tool"]
    assert main("run", "app.pyz").command == ["bin/python", "app.pyz"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("--opt-level O5 --diagnose", {"SHIM_OPT_LEVEL": "O5", "SHIM_DIAGNOSE": "1"}),
        ("--opt_level=o2", {"SHIM_OPT_LEVEL": "O2"}),
        ("--opt-level 0", {"SHIM_OPT_LEVEL": "O0"}),
        ("--bf16 --fast", {"SHIM_BF16": "1", "SHIM_FAST": "1"}),
        ("--keep-float32 'head.*, norm,' --keep_float32=*.bias", {"SHIM_KEEP_FLOAT32": "head.*,norm,*.bias"}),
        ("--no-legacy", {"SHIM_LEGACY": "0"}),
        ("--torch 1.7.1+cu110", {"SHIM_LEGACY_TORCH": "1.7.1+cu110"}),
        ("--trust_checkpoints", {"SHIM_TRUST_CHECKPOINTS": "1"}),
        ("--fast CUDA_VISIBLE_DEVICES=0,1 A=b=c", {"SHIM_FAST": "1", "CUDA_VISIBLE_DEVICES": "0,1", "A": "b=c"}),
    ],
)
def test_flags_become_environment_variables(main, words, expected):
    launch = main("run", *shlex.split(words), "train.py")
    assert (launch.command, variables(launch)) == (["bin/python", "train.py"], expected)


def test_a_flag_outranks_its_inherited_variable_and_leaves_the_others(main):
    launch = main("run", "--opt-level", "O2", "train.py", inherited={"SHIM_OPT_LEVEL": "bad", "SHIM_FAST": "1"})
    assert variables(launch) == {"SHIM_OPT_LEVEL": "O2", "SHIM_FAST": "1"}


def test_this_python_leads_the_path_only_if_it_is_not_on_it(main):
    for before, after in (("other", ["bin", "other"]), (f"other{os.pathsep}bin", ["other", "bin"])):
        assert main("run", "train.py", inherited={"PATH": before}).environment["PATH"].split(os.pathsep) == after


@pytest.mark.parametrize(
    ("interpreter", "kept"),
    [
        (["-mshim"], []),
        (["-um", "shim"], ["-u"]),
        (["-u", "-W", "error", "-m", "shim"], ["-u", "-W", "error"]),
        (["-X", "dev", "-OBmshim"], ["-X", "dev", "-OB"]),
        (["bin/shim"], []),
    ],
)
def test_interpreter_options_carry_over(main, interpreter, kept):
    assert main("run", "train.py", "shim", interpreter=interpreter).command[1:] == [*kept, "train.py", "shim"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --opt-level 01 train.py", "not the number zero: write 'O1'"),
        ("run --opt-level O9 train.py", "'O9'. The choices are O0, O1"),
        ("run SHIM_OPT_LEVEL=02 train.py", "SHIM_OPT_LEVEL: unknown level '02'"),
        ("run SHIM_LEGACY_TORCH=old train.py", "SHIM_LEGACY_TORCH: 'old' is not a release of torch"),
        ("run --trust-checkpoints SHIM_LEGACY=0 train.py", "--trust-checkpoints works through the rules that"),
        ("run --torch 1.44 train.py", "'1.44' is not a release of torch"),
        ("run --torch train.py", "'train.py' is not a release of torch"),
        ("run --torch 1.4 --no-legacy train.py", "--torch works through the rules that --no-legacy"),
        ("run --keep-float32 , train.py", "the pattern is empty"),
        ("run --keep-fp32 head train.py", "unknown option --keep-fp32. Did you mean --keep-float32?"),
        ("run --trust train.py", "Did you mean --trust-checkpoints?"),
        ("run --epochs=3 train.py", "unknown option --epochs. A script's options go after its name"),
        ("run --fp16 train.py", "unknown option --fp16. A script's options go after its name"),
        ("run --steps 3 train.py", "--steps is an option of shim check"),
        ("check --levels O1 O2 train.py", "--levels O1,O2."),
        ("run \u2014fast train.py", "two hyphens"),
        ("run", "name a script"),
        ("run -m", "name a script"),
        ("run A=1", "name a script"),
        ("run trian.py", "Did you mean train.py?"),
        ("run ./trian.py", "Did you mean ./train.py?"),
        ("run traner", "no such program on PATH. Did you mean trainer?"),
        ("run torch.distributed.launch", "write -m torch.distributed.launch"),
        ("run bin", "a folder with no __main__.py"),
        ("run 'train.py --lr 1'", "a whole command in quotes"),
        ("run python3.9 -W error -uI train.py", "can't start under python -E, -I or -S"),
        ("run work.ipynb", "is a notebook"),
        ("run go.sh", "'/no/fish', which is missing"),
        ("run weights.pt", "is no script"),
        ("train.py", "write: python -m shim run [OPTIONS] SCRIPT"),
        ("--fast run train.py", "write: python -m shim run [OPTIONS] SCRIPT"),
    ],
)
def test_bad_usage_is_explained_and_runs_nothing(main, capsys, words, message):
    for name, text in {"work.ipynb": "{}", "go.sh": "#!/no/fish\n", "weights.pt": "\0"}.items():
        write(Path(name), text)
    with pytest.raises(SystemExit, match="2"):
        main(*shlex.split(words))
    assert message in capsys.readouterr().err


def test_an_interpreter_that_would_ignore_the_alias_is_refused():
    result = python("-E", "-m", "shim", "run", "-m", "this")
    assert (result.returncode, result.stdout) == (2, "")
    assert "can't start under python -E" in result.stderr


def test_the_launcher_imports_no_torch(tmp_path):
    console_script = write(tmp_path / "shim", "import sys; sys.path[0] = ''\nfrom shim.__main__ import main\nmain()")
    for start in (["-m", "shim"], [console_script]):
        result = python("-X", "importtime", *start, "run", "--opt-level", "O2", "-m", "platform")
        imported = [line.rpartition("|")[2].strip() for line in result.stderr.splitlines()]
        assert (result.returncode, "shim.launch" in imported, "torch" in imported) == (0, True, False)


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


@posix
def test_signals_reach_the_script_and_its_death_is_the_commands(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGUSR1, lambda *_: os.write(1, b'handled\\n'))\n"  # it may interrupt the print
        "print('ready', flush=True)\n"
        "for _ in range(1200): time.sleep(0.1)\n"
    )
    command = [sys.executable, "-m", "shim", "run", "--fast", script]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == "handled\n"
        process.terminate()
        assert process.wait() == -signal.SIGTERM


@posix
def test_a_shell_scripts_pythons_find_apex_and_its_pipelines_and_status_are_its_own(tmp_path):
    script = write(tmp_path / "train.sh", "python -c 'import apex; print(1)'; yes | head -1; echo \"$1\"; exit 7")
    result = python("-m", "shim", "run", script, "$(two words)")
    assert (result.returncode, result.stdout, result.stderr) == (7, "1\ny\n$(two words)\n", "")


@posix
def test_idle_flags_are_reported_once_whatever_the_number_of_processes(tmp_path):
    many = f"TMPDIR={tmp_path} python -m shim run --fast --no-legacy --bf16 bash -c 'python -c 0; python -c 0; exit 3'"
    result = python("-m", "shim", "run", "bash", "-c", many)
    assert result.returncode == 3
    (line,) = result.stderr.splitlines()
    assert line.startswith("shim: --bf16 and --fast had no effect: the command ended with no call of amp.initialize")
    assert list(tmp_path.iterdir()) == []


@posix
def test_flags_are_idle_where_amp_is_disabled():
    code = "import torch; from apex import amp; amp.initialize(torch.nn.Linear(1, 1), enabled=False)"
    result = python("-m", "shim", "run", "--diagnose", "python", "-c", code)
    assert result.returncode == 0
    assert "--diagnose had no effect: amp.initialize was only called with enabled=False" in result.stderr


APEX_SCRIPT = """
import json, multiprocessing, sys

def train(report):
    import torch
    from apex import amp

    model = torch.nn.Linear(2, 1)
    amp.initialize(torch.nn.Linear(2, 1), enabled=False)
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


@posix
def test_a_process_spawned_under_torchrun_in_the_background_trains_at_the_overriding_level(tmp_path):
    script, report = write(tmp_path / "train.py", APEX_SCRIPT), tmp_path / "report.json"
    torchrun = ["torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=1", str(script), str(report)]
    result = python("-m", "shim", "run", "--opt-level", "O5", "bash", "-c", f"{shlex.join(torchrun)} &")
    assert "had no effect" not in result.stderr
    assert json.loads(report.read_text()) == ["shim", "torch.bfloat16", pytest.approx(0.1, abs=0.005)], result.stderr


def test_old_names_are_back_in_a_script_unless_it_is_run_with_no_legacy():
    command = ["python", "-c", "import inspect; print(inspect.getargspec(lambda x: 0).args)"]
    assert python("-m", "shim", "run", *command).stdout == "['x']\n"
    without = python("-m", "shim", "run", "--no-legacy", *command)
    assert ("no attribute 'getargspec'" in without.stderr) == (sys.version_info >= (3, 11))
