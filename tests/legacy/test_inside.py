"""The rules in a process with torch. The tests in `inside/` need them on in their own process."""

from pathlib import Path


def test_install_reaches_libraries_that_are_imported_already(run):
    code = """
        import os, numpy, torch, shim
        print(hasattr(numpy, "float"), hasattr(torch, "rfft"))
        del os.environ["SHIM_LEGACY"]
        shim.install()
        print(numpy.Inf, torch.ones(2).masked_fill(torch.tensor([1, 0]).byte(), 0).tolist(), torch._six.PY3)
    """
    result = run(code=code, flags=["--no-legacy"])
    assert result.stdout == "False False\ninf [0.0, 1.0] True\n", result.stderr


def test_with_the_rules_on(run):
    result = run(
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-o",
        "python_files=check_*.py",
        Path(__file__).parent / "inside",
    )
    assert result.returncode == 0, result.stdout + result.stderr


def test_an_old_torch_refuses_a_count_that_a_shared_mask_cannot_hold(run):
    code = """
        import torch
        print(torch.div(torch.tensor(-7), 2, rounding_mode="floor").item())
        mask = torch.ones(2, 2) > 0
        mask[0] += mask[1]
    """
    result = run(code=code, flags=["--torch", "1.1"])
    assert result.stdout == "-4\n"
    assert "Call `.byte()` on the comparison" in result.stderr
