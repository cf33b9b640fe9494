"""Each way to install gives a command line that works outside the checkout. The git URL installs the last commit.

`nox -s package` names this file, which pytest would otherwise pass over: it builds five times, and needs a registry.
"""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

import shim

ROOT = Path(__file__).parents[1]
TRAINING = ("train.py", "--opt-level", "O2", "--epochs", "2")


def run(*command, folder=None, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, ROOT)  # the wheel is built from the sdist
    (sdist,), (wheel,) = folder.glob("*.tar.gz"), folder.glob("*.whl")
    return {"sdist": sdist, "wheel": wheel, "git": f"git+{ROOT.as_uri()}"}


@pytest.fixture
def install(tmp_path):
    """Into a new environment, which borrows torch and the example's libraries from this one. Returns `shim` there."""
    home = tmp_path / "environment"
    run(sys.executable, "-m", "venv", home)
    (site,) = home.glob("lib/*/site-packages")
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "shim" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    (site / "borrowed.pth").write_text(f"{borrowed}\n")
    example = (ROOT / "examples/digits.py").read_text()
    (tmp_path / "train.py").write_text(example.replace("import shim as amp", "from apex import amp"))

    def install(*arguments, **variables):
        run(home / "bin/python", "-m", "pip", "install", "--no-cache-dir", *arguments, folder=tmp_path, **variables)
        return lambda *words: run(home / "bin/shim", *words, folder=tmp_path)

    return install


def accuracy(output):
    (row,) = [line.split() for line in output.splitlines() if line.startswith("O2  ")]
    return float(row[1].rstrip("%"))


@pytest.mark.parametrize("way", ["sdist", "wheel", "git"])
def test_an_install_runs_speeds_up_and_checks_an_old_script(sources, install, tmp_path, way):
    command = install(sources[way])
    assert command("--version").split() == ["shim", shim.__version__]
    info = command("info")
    assert f"extension: {tmp_path}" in info and "cpu: extension kernels" in info
    assert accuracy(command("run", *TRAINING)) > 90
    assert accuracy(command("run", "--fast", *TRAINING)) > 90
    command("check", "--levels", "O2", "--steps", "5", "--report", "report", *TRAINING)  # passes only if it is safe
    assert (tmp_path / "report/report.html").stat().st_size


def test_the_options_of_older_install_commands_are_accepted(sources, install):
    command = install(sources["sdist"], "--config-settings=cmake.define.SHIM_CUDA=OFF", CUDAARCHS="75;90")
    assert "cpu: extension kernels" in command("info")


def test_without_a_compiler_the_install_trains_and_says_what_it_lacks(sources, install):
    command = install(sources["sdist"], CXX="no-such-compiler")
    assert "plain torch kernels, because the extension was not built" in command("info")
    assert accuracy(command("run", *TRAINING)) > 90
