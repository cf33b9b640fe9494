from matrix.cross.cases import cases
from matrix.harness.compare import check


def pytest_generate_tests(metafunc):
    metafunc.parametrize("case", cases(metafunc.config.getoption("--rounds")), ids=lambda case: case.id)


def test_case(case, device):
    check(case.setup(device), case.program(), case.kernels)
