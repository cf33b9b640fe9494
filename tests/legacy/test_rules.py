"""Each rule gives what an old release gave. `evaluate.py` describes the cases and how their values were recorded."""

import importlib.metadata
import importlib.util
import json
import platform
import re

import pytest

from shim.legacy.importing import LIBRARIES, rules_of
from shim.legacy.rule import Change
from tests.legacy import evaluate

FILES = sorted(path.stem for path in evaluate.CASES.glob("*.txt"))
INSTALLED = [name for name in FILES if name == "python" or (name != "results" and importlib.util.find_spec(name))]

#: Two have tests of their own. numpy 2 has `bool` again, and `cgi` as a whole is restored from Python 3.13 on.
ELSEWHERE = ("argparse.ArgumentParser.parse_known_args", "numpy.load", "numpy.bool", "cgi.escape")


def values_and_summary(result):
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1]), result.stderr


@pytest.fixture(scope="module")
def restored(run):
    return values_and_summary(run(evaluate.__file__, *INSTALLED))


@pytest.fixture(scope="module")
def as_torch_1_0(run):
    return values_and_summary(run(evaluate.__file__, "results", flags=["--torch", "1.0"]))


def is_close(got, known):
    if isinstance(known, dict):
        return isinstance(got, dict) and got.keys() == known.keys() and all(is_close(got[k], known[k]) for k in known)
    if isinstance(known, list):
        return isinstance(got, list) and len(got) == len(known) and all(map(is_close, got, known))
    return type(got) is type(known) and got == (pytest.approx(known, 1e-5, 2e-6) if type(known) is float else known)


def differences(values, library):
    known = evaluate.known(library)
    return {
        code: (values[code], known[code])
        for _, code in evaluate.read(library)[1]
        if not is_close(values[code], known[code])
    }


def release(text):
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def installed_release(library):
    if library == "python":
        return release(platform.python_version())
    return release(importlib.metadata.version({"PIL": "pillow", "yaml": "pyyaml"}.get(library, library)))


def needing_their_library(names):
    skip = pytest.mark.skip(reason="not installed: `nox -s legacy` has it")
    return [pytest.param(name, marks=() if name in INSTALLED else skip) for name in names if name != "results"]


@pytest.mark.parametrize("library", needing_their_library(FILES))
def test_old_code_gives_its_old_value(restored, library):
    assert differences(restored[0], library) == {}


@pytest.mark.parametrize("library", needing_their_library(FILES))
def test_a_case_uses_each_rule_that_this_release_needs(restored, library):
    rules = [rule for rule in rules_of(library) if not isinstance(rule, Change) and rule.dotted not in ELSEWHERE]
    needed = [rule.label for rule in rules if release(rule.since) <= installed_release(library)]
    assert [label for label in needed if f"  {label}  at " not in restored[1]] == []


def test_each_library_has_cases():
    assert set(LIBRARIES) - set(FILES) == {"megatron.core"}  # run against the real one, in the matrix


def test_an_old_torch_gives_its_results(as_torch_1_0):
    assert differences(as_torch_1_0[0], "results") == {}
    changes = [rule.label for rule in rules_of("torch") if isinstance(rule, Change)]
    assert [label for label in changes if f"  {label}  at " not in as_torch_1_0[1]] == []


@pytest.mark.parametrize(
    ("asked", "wanted"),
    [("", set()), ("2.0", set()), ("1.13.1", {"2.0"}), ("1.7.1+cu110", {"1.8", "1.13", "2.0"})],
)
def test_results_change_only_as_far_back_as_asked(monkeypatch, asked, wanted):
    monkeypatch.setenv("SHIM_LEGACY_TORCH", asked)
    assert {rule.since for rule in rules_of("torch") if isinstance(rule, Change) and rule.is_wanted()} == wanted
