"""The manual's examples run, its links lead somewhere, and what is made from the code is current."""

import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import shim
from docs import generate

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def blocks(page, language):
    found = re.findall(rf"^( *)```{language}\n(.*?)^\1```", PAGES[page].read_text(), re.M | re.S)
    return [textwrap.dedent(code) for _, code in found]


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_a_pages_examples_run_in_order(page, tmp_path, monkeypatch):
    script = tmp_path / "examples.py"
    script.write_text("\n".join(blocks(page, "python")))
    if re.search(
        r"install\(\)|check\(|amp\.lists", script.read_text()
    ):  # these change the process, or start the script again
        subprocess.run([sys.executable, script], check=True, cwd=ROOT)
    else:
        monkeypatch.chdir(tmp_path)
        exec(compile(script.read_text(), script, "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "py")])
def test_fragments_that_need_a_gpu_or_another_library_use_real_names(page):
    for code in blocks(page, "py"):
        compile(code, page, "exec")
        assert all(hasattr(shim, name) for name in re.findall(r"(?<![.\w])amp\.(\w+)", code))


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    plain = (re.sub(r"\]\(.*?\)", "", title).lower() for title in titles)
    return {re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in plain}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", PAGES[page].read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", PAGES["README.md"].read_text())) == set(PAGES) - {"README.md"}


@pytest.mark.parametrize("page", generate.PAGES)
def test_a_generated_page_is_current(page):
    assert PAGES[page].read_text() == generate.PAGES[page](), "run python -m docs.generate"


def test_the_reference_has_every_function_and_every_argument():
    names = [name for section in generate.SECTIONS.values() for name in section]
    assert {name for name in shim.__all__ if inspect.isfunction(getattr(shim, name))} <= set(names)
    for function in map(generate.find, names):
        explained = [name.lstrip("*") for name in generate.arguments(inspect.getdoc(function))]
        assert explained == list(inspect.signature(function).parameters), function


def test_every_environment_variable_is_listed():
    used = {name for path in ROOT.glob("shim/**/*.py") for name in re.findall(r'"(SHIM_\w+)"', path.read_text())}
    assert used == set(re.findall(r"SHIM_\w+", PAGES["settings.md"].read_text()))
