"""Each planted fault is found, in its place, and the script passes once it is cured."""

import re
from pathlib import Path

import pytest

from matrix.check import loop
from matrix.check.habits import HABITS
from matrix.check.plants import PLANTS, Plant
from shim.check import check


def own_level(script):
    return re.search(r'opt_level="(O\d)"', script.read_text())[1]


def assert_found(plant, script, report):
    assert report.status == 1, str(report)
    first = report.levels[0].faults[0]
    assert first.kind == plant.kind, str(report)
    assert re.search(plant.where, "".join(first.names[:1])), str(report)
    assert re.search(plant.advice, f"{first.cause} {first.remedy}", re.DOTALL), str(report)
    if "# here" in script.read_text():
        assert (first.line or "").endswith("# here"), str(report)


@pytest.mark.parametrize("name", PLANTS)
def test_the_fault_is_found_in_its_place(name, device, seed, tmp_path):
    script = loop.write(tmp_path, **PLANTS[name].slots)
    assert_found(PLANTS[name], script, check([script, device], levels=own_level(script), seed=seed))


def test_a_small_radius_is_found_in_a_network_whose_relus_make_float32_sensitive_too(device, seed):
    script = Path(__file__).parent / "scripts/small_radius.py"
    report = check([script, device], levels="O1", steps=5, seed=seed)
    assert_found(Plant("gradient", "alpha|beta", "finite difference", {}), script, report)


@pytest.mark.parametrize("name", PLANTS)
def test_the_cured_script_is_safe(name, device, seed, tmp_path):
    script = loop.write(tmp_path, **{**PLANTS[name].slots, **PLANTS[name].cure})
    report = check([script, device], levels=own_level(script), seed=seed)
    assert report.safe, str(report)


@pytest.mark.parametrize("name", HABITS)
def test_a_sound_habit_is_safe(name, device, seed, tmp_path):
    report = check([loop.write(tmp_path, **HABITS[name]), device], seed=seed)
    assert [bool(level.faults) for level in report.levels] == [False, False], str(report)
