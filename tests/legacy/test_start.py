"""What the rules do for a whole run: flags, imports, probes, the summary and the hints. None of this needs torch."""

import sys

import pytest

from shim.legacy.hints import HINTS, hint_for

RANK = """
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("{}", type=int, default=-1, dest="rank")
parser.add_argument("rest", nargs="*")
options, unknown = parser.parse_known_args()
print(options.rank, options.rest + unknown, parser.parse_args(["--local-rank", "5"]).rank)
"""


@pytest.mark.parametrize(
    ("declared", "words", "expected"),
    [
        ("--local_rank", ["--local-rank=1"], "1 [] 5"),
        ("--local_rank", ["--local-rank", "2", "--other"], "2 ['--other'] 5"),
        ("--local_rank", ["--local_rank=3"], "3 [] 5"),
        ("--local_rank", ["--", "--local-rank=1"], "-1 ['--local-rank=1'] 5"),
        ("--local-rank", ["--local-rank=1"], "1 [] 5"),
    ],
)
def test_the_launchers_rank_reaches_the_script(run, declared, words, expected):
    result = run(*words, code=RANK.format(declared))
    assert result.stdout.strip() == expected
    assert ("--local_rank" in result.stderr) == (declared == "--local_rank")


def test_the_rules_import_nothing_that_the_script_did_not(run):
    code = "import sys; print(*(name for name in sys.modules if not name.startswith('_')))"
    with_rules, without = (set(run(code=code, flags=flags).stdout.split()) for flags in ([], ["--no-legacy"]))
    assert "sys" in with_rules
    assert with_rules - without <= {"atexit"}


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site-packages").mkdir()
    return tmp_path / "site-packages"


PROBES = """
import collections, contextlib, fractions, importlib.util
answers = [hasattr(fractions, "gcd"), getattr(collections, "Mapping", None) is not None]
try:
    from collections import Iterable
    answers.append(True)
except ImportError:
    answers.append(False)
try:
    answers.append(bool(fractions.gcd))
except (KeyError, AttributeError):
    answers.append(False)
answers.append(False)
with contextlib.suppress(AttributeError):
    answers[-1] = bool(fractions.gcd)

from collections import Sequence
try:
    from collections import Sized
except ImportError:
    raise RuntimeError("needed")
try:
    def later():
        return fractions.gcd(4, 6)
except Exception:
    pass
"""


def test_a_library_gets_the_names_that_it_needs_and_not_those_that_it_asks_about(run, site, tmp_path):
    (site / "library.py").write_text(PROBES)
    (tmp_path / "own.py").write_text(PROBES)
    code = "import own, library; print(own.answers, library.answers, library.later(), library.Sized.__name__)"
    assert run(code=code, path=[site, tmp_path]).stdout == f"{[True] * 5} {[False] * 5} 2 Sized\n"


def test_an_installed_module_and_a_scripts_own_come_first(run, tmp_path):
    for name in ("imp", "yaml"):
        (tmp_path / f"{name}.py").write_text("def load(text): return 'own'")
    result = run(
        code="import imp, yaml; print(imp.load(1), yaml.load(1), hasattr(yaml.load, '__wrapped__'))", path=[tmp_path]
    )
    assert (result.stdout, result.stderr) == ("own own False\n", "")


def test_the_run_says_once_which_rules_its_processes_used_and_where(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    script = tmp_path / "train.py"
    script.write_text(
        "import fractions, subprocess, sys\n"
        "if len(sys.argv) > 1:\n"
        "    print(fractions.gcd(4, 6), fractions.gcd(6, 9))\n"
        "else:\n"
        "    [subprocess.run([sys.executable, __file__, 'rank']) for _ in range(2)]\n"
    )
    result = run(script)
    assert result.stdout == "2 3\n2 3\n"
    assert result.stderr.splitlines() == [
        "shim: this run used rules for old scripts (--no-legacy turns them off):",
        f"  fractions.gcd  at {script}:3",
    ]
    assert list(tmp_path.iterdir()) == [script]


def test_an_error_that_no_rule_mends_reads_as_it_does_without_them(run):
    with_rules, without = (run(code="open('/no/such/file')", flags=flags) for flags in ([], ["--no-legacy"]))
    assert "FileNotFoundError" in with_rules.stderr
    assert with_rules.stderr == without.stderr


def test_a_script_that_does_not_parse_gets_its_hint(run, tmp_path):
    (tmp_path / "train.py").write_text("x = x.cuda(async=True)\n")
    result = run(tmp_path / "train.py")
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == (
        "shim: `async` is a keyword since Python 3.7. Write `non_blocking=True` in its place."
    )


ERRORS = {
    "No module named 'pkg_resources'": "setuptools<81",
    "No module named 'distutils'": "pip install setuptools",
    "No module named 'audioop'": "Python 3.11",
    "Error building extension 'nms': nms.cu:5:10: fatal error: THC/THC.h: No such file or directory": "ATen",
    "x.cuda(async=True)\nSyntaxError: invalid syntax": "non_blocking",
    "No module named 'torch.utils.ffi'": "cpp_extension",
    "Legacy autograd function with non-static forward method is deprecated.": "static",
    "Found dtype Long but expected Float": "torch.full",
    "result type Float can't be cast to the desired output type Long": "--torch 1.4",
    "or set SHIM_TRUST_CHECKPOINTS=1.\n\nDuring handling of the above exception": "torch.load refused",
    "tensors used as indices must be long, int, byte or bool tensors": "`/`",
    "Expected parameter scale (Tensor of shape ()) of distribution Normal(loc: 0.0, scale: 0.0)": "--torch 1.7",
    "view size is not compatible with input tensor's size and stride": "reshape",
    "Inplace update to inference tensor outside InferenceMode is not allowed.": "read-only",
    "'Tensor' object has no attribute 'refine_names'": "permute",
    "No module named 'torch.distributed.pipeline'": "pipelining",
    "module 'torchvision.io' has no attribute 'read_video'": "TorchCodec",
    "only 0-dimensional arrays can be converted to Python scalars": "item()",
    "Python integer 300 out of bounds for uint8": "astype",
    "module 'numpy' has no attribute 'npv'": "numpy-financial",
    "Negation, the `-` operator, on a bool tensor is not supported.": ".byte()",
    "module 'torch' has no attribute 'pstrf'": "dpstrf",
    "cannot import name '_worker_loop' from 'torch.utils.data.dataloader'": "collate_fn",
    "data type 'Float32' not understood": "lower case",
    "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`)": "tuple(index)",
    "module 'ast' has no attribute 'Num'": "ast.Constant",
    "module 'scipy' has no attribute 'zeros'": "from numpy",
    "Object arrays cannot be loaded when allow_pickle=False": "--trust-checkpoints",
    "No module named 'transformers.modeling_bert'": "older transformers",
}


def test_each_known_error_has_its_own_hint():
    hints = {message: hint_for(RuntimeError(message)) for message in ERRORS}
    assert [message for message, remedy in ERRORS.items() if remedy not in (hints[message] or "")] == []
    assert set(hints.values()) == {hint for _, _, hint in HINTS}
    assert hint_for(ModuleNotFoundError("No module named 'other'")) is None


def test_a_cause_that_a_library_buries_gets_its_hint():
    error = OSError("Unable to load weights.")
    error.__context__ = refusal = RuntimeError("Weights only load failed: or set SHIM_TRUST_CHECKPOINTS=1.")
    assert "--trust-checkpoints" in hint_for(error)
    assert hint_for(refusal) is None  # it names the remedy itself
    error.__context__ = ModuleNotFoundError("No module named 'pkg_resources'")
    assert hint_for(error) is None


def test_importing_shim_restores_nothing():
    import fractions

    assert "shim" in sys.modules
    assert not hasattr(fractions, "gcd")
