"""The engines need Catalyst, so their tests are in matrix/downstream."""

import subprocess
import sys
from collections import OrderedDict
from pathlib import Path

import pytest
import torch
from torch import nn

import shim
from shim.catalyst import initialize_apex


def test_the_default_is_o0_and_the_result_is_a_pair(device):
    model = nn.Linear(2, 2, device=device)
    assert initialize_apex(model) == (model, None)
    assert shim._amp_state.opt_properties.opt_level == "O0"
    assert model(torch.ones(1, 2, device=device)).dtype == torch.float32


def test_options_count_and_unknown_keys_are_ignored(device):
    model = nn.Linear(2, 2, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    result = initialize_apex(model, optimizer, opt_level="O2", loss_scale=8, apex=True, local_rank=0, models="other")
    assert result == (model, optimizer)
    assert model.weight.dtype == torch.float16
    assert shim.status(optimizer).loss_scale == 8


def test_dicts_come_back_as_ordered_dicts(device):
    models = {key: nn.Linear(2, 2, device=device) for key in "ba"}
    optimizers = {key.upper(): torch.optim.SGD(model.parameters(), 0.1) for key, model in models.items()}
    for result, given in zip(initialize_apex(models, optimizers, opt_level="O2"), (models, optimizers), strict=True):
        assert type(result) is OrderedDict
        assert list(result.items()) == list(given.items())
    assert {model.weight.dtype for model in models.values()} == {torch.float16}
    assert {master.dtype for each in optimizers.values() for master in shim.master_params(each)} == {torch.float32}


def test_a_list_of_two_models_is_not_taken_for_the_pair():
    models = [nn.Linear(2, 2), nn.Linear(2, 2)]
    assert initialize_apex(models) == (models, None)


def test_an_engine_without_catalyst_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "catalyst", None)
    with pytest.raises(ImportError, match=r"AmpEngine needs Catalyst 22\.4.*uv pip install"):
        from shim.catalyst import AmpEngine  # noqa: F401


def test_importing_shim_imports_neither_catalyst_nor_the_alias(tmp_path):
    (tmp_path / "catalyst.py").write_text("raise SystemExit('imported')")
    code = (
        f"import importlib.util, sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "import shim, shim.alias; shim.catalyst.initialize_apex; print(importlib.util.find_spec('apex'))"
    )
    root = Path(shim.__file__).parent.parent
    result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True, timeout=300)
    assert (result.stdout, result.returncode) == ("None\n", 0), result.stderr
