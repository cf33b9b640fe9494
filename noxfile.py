"""`nox` runs the linters, the tests and the matrix, and `nox -l` lists the rest. Arguments after `--` go to the tool.

Torch is gigabytes, so the sessions share one environment, .nox/shared. SHIM_TORCH, a requirement such as
"torch==2.13.0", chooses its torch. Each value of the torch axis has an environment of its own.
"""

import hashlib
import os
import runpy
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import nox

ROOT = Path(__file__).parent
TOOLS = ("ruff~=0.17.8", "mypy~=2.5.0")
#: A test that deadlocks ends the run, with every thread's stack.
WATCHDOG = ("-o", "faulthandler_timeout=600", "-o", "faulthandler_exit_on_timeout=true")
LEVELS = ("O0", "O1", "O2", "O3", "O4", "O5")
FAMILIES = {"cross": LEVELS, "sequences": LEVELS, "darts": LEVELS, "distributed": ("O1", "O2")}
#: The torch axis. A cell that names no torch takes that of the shared environment.
TORCHES = {"oldest": "torch==2.4.1", **{f"2.{n}": f"torch==2.{n}.*" for n in (6, 8, 10, 12, 14)}, "newest": "torch"}
CELLS = [
    (family, level, which)
    for which in (None, "oldest", "newest")
    for family, levels in FAMILIES.items()
    for level in levels
]
#: For each major version of CUDA, the oldest compiler that a supported torch brings. For the latest, the newest.
NVRTC = ("nvidia-cuda-nvrtc-cu11==11.8.89", "nvidia-cuda-nvrtc-cu12==12.1.105", "nvidia-cuda-nvrtc==13.*")
DOWNSTREAM = runpy.run_path(str(ROOT / "matrix/downstream/environments.py"))["ENVIRONMENTS"]

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "none"
nox.options.sessions = ["lint", "types", "tests", "matrix"]


class Environment:
    """A virtual environment that outlives sessions, and repeats a step only when what it depends on has changed."""

    def __init__(self, session: nox.Session, name: str = "shared", torch: str | None = None) -> None:
        self.session, self.home = session, ROOT / ".nox" / name
        self.torch = torch or os.environ.get("SHIM_TORCH", "torch")
        self.python = self.home / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        self.once("venv", sys.version, lambda: session.run(sys.executable, "-m", "venv", "--clear", self.home))

    def once(self, step: str, inputs: object, action: Callable[[], object]) -> None:
        stamp, digest = self.home / f"{step}.done", hashlib.sha256(repr(inputs).encode()).hexdigest()
        if not (stamp.exists() and stamp.read_text() == digest):
            stamp.unlink(missing_ok=True)
            action()
            stamp.write_text(digest)

    def run(self, *arguments: str | Path, path: Sequence[Path] = ()) -> None:
        # Installing compiles no bytecode, since most of torch is never imported. So the first import must keep its own.
        variables = {"PYTHONPATH": os.pathsep.join(map(str, path)) or None, "PYTHONDONTWRITEBYTECODE": None}
        self.session.run(self.python, "-m", *arguments, env=variables)

    def install(self, step: str, *arguments: str) -> "Environment":
        self.once(step, arguments, lambda: self.run("pip", "install", "--quiet", "--no-compile", *arguments))
        return self

    def install_apart(self, name: str, *requirements: str) -> Path:
        """Into a folder of their own, without their dependencies."""
        target = self.home / name

        def install() -> None:
            shutil.rmtree(target, ignore_errors=True)
            self.uv_install("--no-deps", f"--target={target}", *requirements)

        self.once(name, requirements, install)
        return target

    def uv_install(self, *arguments: str) -> None:
        """uv takes the metadata of Catalyst's releases, which pip refuses, and unpacks torch several times faster."""
        self.install("uv", "uv").run("uv", "pip", "install", "--quiet", f"--python={self.python}", *arguments)

    def with_tools(self) -> "Environment":
        return self.install("tools", *TOOLS)

    def with_extra(self, extra: str) -> "Environment":
        return self.install(extra, self.torch, *nox.project.load_toml()["project"]["optional-dependencies"][extra])

    def with_extension(self) -> "Environment":
        """Python code is imported from the checkout, so only the extension's sources call for another build."""
        files = sorted(path for path in (ROOT / "csrc").rglob("*") if path.is_file())
        sources = [(path.name, path.read_bytes()) for path in (ROOT / "pyproject.toml", *files)]
        self.once("build", sources, lambda: self.run("pip", "install", "--no-deps", "--force-reinstall", ROOT))
        return self

    def pytest(self, *arguments: str, path: Sequence[Path] = ()) -> None:
        """The checkout leads the path, so that child processes too import it and not the installed copy."""
        self.with_extra("test").with_extension()
        self.run("pytest", "-q", *WATCHDOG, *arguments, *self.session.posargs, path=(ROOT, *path))

    def matrix(self, report: str, *arguments: str) -> None:
        self.pytest("-n", "auto", "--dist=worksteal", f"--report=reports/{report}", *arguments)


def on_torch(session: nox.Session, which: str | None) -> Environment:
    if which is None:
        return Environment(session)
    environment = Environment(session, which, TORCHES[which])
    environment.uv_install("--upgrade-package=torch", environment.torch)
    return environment


@nox.session
def lint(session: nox.Session) -> None:
    """Ruff's checks and format."""
    environment = Environment(session).with_tools()
    environment.run("ruff", "check", ".")
    environment.run("ruff", "format", "--check", ".")


@nox.session
def types(session: nox.Session) -> None:
    """Mypy on the package."""
    Environment(session).with_tools().with_extra("test").run("mypy", *session.posargs)


@nox.session
def tests(session: nox.Session) -> None:
    """Unit and property tests."""
    Environment(session).pytest("-n", "auto", "--dist=loadscope", "--junitxml=reports/tests.xml", "tests")


@nox.session
def matrix(session: nox.Session) -> None:
    """Every family at every opt level, and the planted faults."""
    Environment(session).matrix("matrix", "matrix")


@nox.session
@nox.parametrize("family, level, which", CELLS, ids=["-".join(filter(None, cell)) for cell in CELLS])
def cell(session: nox.Session, family: str, level: str, which: str | None) -> None:
    """One family at one opt level, on one torch."""
    report = "-".join(filter(None, (family, level, which)))
    on_torch(session, which).matrix(report, f"matrix/{family}", f"--opt-level={level}")


@nox.session
@nox.parametrize("name", list(FAMILIES), ids=list(FAMILIES))
def family(session: nox.Session, name: str) -> None:
    """One family at every opt level."""
    Environment(session).matrix(name, f"matrix/{name}")


@nox.session
@nox.parametrize("name", LEVELS, ids=LEVELS)
def level(session: nox.Session, name: str) -> None:
    """Every family at one opt level."""
    Environment(session).matrix(name, *(f"matrix/{family}" for family in FAMILIES), f"--opt-level={name}")


@nox.session
def faults(session: nox.Session) -> None:
    """Plant faults in shim, and prove that the matrix catches each."""
    Environment(session).matrix("faults", "matrix/faults")


@nox.session
def check(session: nox.Session) -> None:
    """Prove that `shim check` finds planted faults, and raises no false alarm. Slow."""
    environment, name = Environment(session), "catalyst-22.4"  # for one of the examples
    catalyst = environment.install_apart(name, *DOWNSTREAM[name].requirements)
    environment.pytest("-n", "auto", "--dist=worksteal", "--report=reports/check", "matrix/check", path=[catalyst])


@nox.session
def legacy(session: nox.Session) -> None:
    """The rules for old scripts, with every library that has some."""
    environment = Environment(session, "legacy")
    environment.uv_install(environment.torch, "torchvision", "librosa", "pyyaml", "timm", "transformers")
    environment.pytest("tests/legacy")


@nox.session
@nox.parametrize("name", list(DOWNSTREAM), ids=list(DOWNSTREAM))
def downstream(session: nox.Session, name: str) -> None:
    """A real trainer that was written for Apex."""
    environment, wanted = Environment(session), DOWNSTREAM[name]
    target = environment.install_apart(name, *wanted.requirements)
    if wanted.torchvision:
        environment.install("torchvision", environment.torch, "torchvision")
    environment.pytest(f"--report=reports/{name}", wanted.tests, path=[target])


@nox.session
@nox.parametrize("which", list(TORCHES), ids=list(TORCHES))
def torch(session: nox.Session, which: str) -> None:
    """The tests and the matrix on another torch, in an environment of its own."""
    on_torch(session, which).matrix(f"torch-{which}", "tests", "matrix")


@nox.session
def oldest(session: nox.Session) -> None:
    """The conformance tests, the fallbacks and a slice of the matrix, on the oldest torch."""
    environment = on_torch(session, "oldest")
    environment.pytest("-n", "auto", "--junitxml=reports/oldest-tests.xml", "tests/conformance", "tests/torch_private")
    environment.matrix("oldest", "matrix/cross", "matrix/sequences", "--opt-level=O2")


@nox.session
def kernels(session: nox.Session) -> None:
    """Compile every GPU kernel with each NVRTC, for its oldest and newest architecture. Needs no GPU."""
    environment = Environment(session)
    compilers = [environment.install_apart(f"nvrtc-{number}", wheel) for number, wheel in enumerate(NVRTC)]
    environment.pytest("tests/kernels/compile_every_kernel.py", path=compilers)


@nox.session
def package(session: nox.Session) -> None:
    """Install from an sdist, a wheel and a git URL, and run the command line from each."""
    Environment(session).install("builder", "build").pytest("tests/install_every_way.py")


@nox.session
def gpu(session: nox.Session) -> None:
    """The tests and a larger matrix. Fails where there is no GPU."""
    Environment(session).matrix("gpu", "--require-gpu", "--rounds=4", "tests", "matrix")


@nox.session
def benchmarks(session: nox.Session) -> None:
    """Time shim beside float32 and torch.amp."""
    Environment(session).with_extra("benchmarks").with_extension().run("benchmarks", *session.posargs)
