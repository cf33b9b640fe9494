import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

import shim


def child(code, cwd):
    result = subprocess.run([sys.executable, "-c", code], cwd=cwd, capture_output=True, text=True, timeout=120)
    return (result.stdout + result.stderr).strip()


@pytest.mark.parametrize("before", [[], ["first", "second"]])
def test_a_second_call_changes_nothing_and_the_search_path_is_kept(before):
    os.environ["PYTHONPATH"] = os.pathsep.join(before)
    shim.install()
    finders, path = list(sys.meta_path), os.environ["PYTHONPATH"]
    shim.install()
    assert (sys.meta_path, os.environ["PYTHONPATH"]) == (finders, path)
    assert path.split(os.pathsep)[1:] == before


def test_a_child_finds_apex_without_importing_torch(tmp_path):
    probe = "import importlib.util as u; print(u.find_spec('apex') is not None)"
    assert child(probe, tmp_path) == "False"
    shim.install()
    more = "import apex, sys, importlib.metadata as m; print(m.version('apex'), {'torch', 'shim'} & set(sys.modules))"
    assert child(f"{probe}; {more}", tmp_path).splitlines() == ["True", "0.1 set()"]


def test_a_childs_own_sitecustomize_still_runs(site):
    folder = site({"custom/sitecustomize.py": "print('ran'); MINE = True"})
    os.environ["PYTHONPATH"] = str(folder / "custom")
    shim.install()
    assert child("import apex, sitecustomize; print(sitecustomize.MINE)", folder).splitlines() == ["ran", "True"]


def test_a_fault_in_a_childs_own_sitecustomize_is_reported(site):
    folder = site({"custom/sitecustomize.py": "import no_such_module"})
    os.environ["PYTHONPATH"] = str(folder / "custom")
    shim.install()
    output = child("import apex; print('alias on')", folder)
    assert "alias on" in output
    assert "No module named 'no_such_module'" in output


def test_a_file_named_shim_beside_the_script_is_named(site):
    folder = site({"project/shim.py": ""}) / "project"
    shim.install()
    code = (  # an editable install's finder would come before the script's folder
        "import sys; sys.meta_path[:] = [f for f in sys.meta_path if 'editable' not in f.__module__]\n"
        "from apex import amp"
    )
    assert f"{folder / 'shim.py'} hides the package shim" in child(code, folder)


@pytest.mark.skipif(os.name == "nt", reason="uses a POSIX environment's layout")
def test_the_installed_pth_file_keeps_the_alias_where_a_script_replaces_the_search_path(tmp_path):
    venv.create(tmp_path, symlinks=True)
    shutil.copy(Path(shim.__file__).parent / "alias/startup/shim.pth", next(tmp_path.glob("lib/*/site-packages")))
    probe = [tmp_path / "bin/python", "-c", "import importlib.util as u; print(u.find_spec('apex') is not None)"]
    assert subprocess.check_output(probe, text=True) == "False\n"
    shim.install()
    os.environ["PYTHONPATH"] = "."
    assert subprocess.check_output(probe, text=True) == "True\n"
