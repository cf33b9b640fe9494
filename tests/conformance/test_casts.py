"""Result dtypes at O1. casts.json was recorded from NVIDIA Apex (e13873de) on an H100."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import shim as amp

RECORDED = json.loads(Path(__file__).with_name("casts.json").read_text())

# Where autocast's dtype is kept on purpose: docs/casts.md gives the reasons. Results for "hh", "ff" and "hf".
H, S = "float16", "float32"
DIFFERENT = {
    'torch.einsum("ij,jk->ik", a, b)': (H, S, H),
    "F.prelu(a, b[0])": (H, S, H),
    "torch.softmax(a, -1)": (S, S, S),
    "F.gelu(a)": (H, S, H),
    "a * b[0, 0]": (H, S, H),
    "b[0, 0] * a": (H, S, H),
    "a + b[0, 0]": (H, S, H),
    **{f"L(nn.{kind}(8, 8))(a[None])[0]": (H, H, H) for kind in ("LSTM", "GRU", "RNN")},
}
DIFFERENT_ON = {"cuda": {"a.log1p()": (S, S, S)}, "cpu": {"a.cpu()": (H, S, H)}}


def run(expression, mix, half, device):
    torch.manual_seed(0)
    a, b = (torch.empty(8, 8, device=device).uniform_(0.1, 0.9).to(half if c == "h" else torch.float32) for c in mix)
    scope = {"torch": torch, "nn": nn, "F": nn.functional, "L": lambda layer: layer.to(device)}
    try:
        result = eval(expression, scope | {"a": a, "b": b, "t": torch.arange(8, device=device)})
    except NotImplementedError as error:
        assert "amp." in str(error), "only our own refusals are expected"
        return "raises NotImplementedError"
    return "bool" if isinstance(result, bool) else str(result.dtype).removeprefix("torch.")


@pytest.mark.parametrize(("level", "half"), [("O1", torch.float16), ("O4", torch.bfloat16)])
def test_dtypes_are_those_that_apex_gave(level, half, device):
    amp.initialize(nn.Linear(1, 1).to(device), opt_level=level, verbosity=0)
    different = DIFFERENT | DIFFERENT_ON[device]
    wrong = {}
    for expression, row in RECORDED.items():
        dtypes = different.get(expression, row.values())
        want = [str(half).removeprefix("torch.") if dtype == H else dtype for dtype in dtypes]
        got = [run(expression, mix, half, device) for mix in row]
        if got != want:
            wrong[expression] = (got, want)
    assert wrong == {}
