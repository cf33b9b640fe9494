"""Part of each family runs with no fault, and then under each planted one. A crash doesn't count as a catch."""

import pytest

from matrix.cross.cases import cases
from matrix.faults.plants import PLANTS
from matrix.harness.compare import MismatchError, check
from matrix.sequences.machine import explore


def cross():
    for case in cases()[::-17]:
        check(case.setup("cpu"), case.program(), case.kernels)


def sequences():
    explore("O2", "cpu", examples=200, shrink=False)


FAMILIES = {"cross": cross, "sequences": sequences}


@pytest.mark.parametrize("family", FAMILIES)
def test_control_with_no_fault(family):
    FAMILIES[family]()


@pytest.mark.parametrize(("family", "plant"), [(family, plant) for family in PLANTS for plant in PLANTS[family]])
def test_fault_is_caught(family, plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(MismatchError):
        FAMILIES[family]()
