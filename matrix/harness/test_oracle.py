"""Reasons to trust the oracle and the comparison."""

import ast
import math
from pathlib import Path

import pytest
import torch

from matrix.harness import oracle, program, rules
from matrix.harness.compare import agree
from matrix.harness.oracle import Near


def test_the_oracle_imports_only_torch_and_the_standard_library():
    allowed = {"dataclasses", "functools", "typing", "torch", "torch.nn"}
    own = {module.__name__ for module in (oracle, program, rules)}
    for module in (oracle, program, rules):
        for node in ast.walk(ast.parse(Path(module.__file__).read_text())):
            if isinstance(node, ast.Import):
                assert {alias.name for alias in node.names} <= allowed
            elif isinstance(node, ast.ImportFrom) and node.module == "matrix.harness":
                assert {f"{node.module}.{alias.name}" for alias in node.names} <= own
            elif isinstance(node, ast.ImportFrom):
                assert node.module in allowed | own


@pytest.mark.parametrize(("fused", "stock"), [("FusedSGD", "SGD"), ("FusedAdam", "AdamW")])
def test_the_written_out_rules_are_pytorchs(fused, stock):
    weights = [program.weights(0)[0] for _ in range(2)]
    for name, weight in zip((fused, stock), weights, strict=True):
        optimizer = rules.reference_optimizer(name, [{"params": [weight], "lr": 0.25}])
        for row in range(4):
            weight.grad = program.batch(row, 0, "cpu").clone()
            optimizer.step()
    torch.testing.assert_close(*weights)
    assert not torch.allclose(weights[0], program.weights(0)[0])


@pytest.mark.parametrize(
    ("values", "dtype", "same"),
    [
        ([4.0, math.inf], torch.float32, True),
        ([4.03, math.nan], torch.float32, True),
        ([4.05, math.inf], torch.float32, False),
        ([math.nan, math.inf], torch.float32, False),
        ([4.0, 0.0], torch.float32, False),
        ([4.0], torch.float32, False),
        ([4.0, math.inf], torch.float16, False),
    ],
)
def test_what_counts_as_agreement(values, dtype, same):
    assert agree(Near([4.0, math.inf], torch.float32, 0.01), Near(values, dtype, 0.0)) is same
    assert not agree(None, Near(values, dtype, 0.0))
