"""`enabled` as scripts really pass it, and the variables behind `shim run`'s flags."""

import pytest
import torch

import shim as amp


def dtypes(*args, **options):
    """Of the weight and of the layer's result."""
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    amp.initialize(model, torch.optim.SGD(model.parameters(), 0.1), *args, verbosity=0, **options)
    return model[0].weight.dtype, model[0](torch.ones(2, dtype=model[0].weight.dtype)).dtype


SINGLE, HALF, BFLOAT = torch.float32, torch.float16, torch.bfloat16


@pytest.mark.parametrize(("text", "dtype"), [("False", SINGLE), ("false ", SINGLE), ("0", SINGLE), ("True", HALF)])
def test_enabled_as_text(text, dtype):
    assert dtypes(enabled=text, opt_level="O2") == (dtype, dtype)


@pytest.mark.parametrize(
    ("text", "options", "level", "expected"),
    [("O2", {}, "O2", HALF), ("O2", {"opt_level": "O5"}, "O5", BFLOAT), ("fp16", {}, "O1", SINGLE)],
)
def test_other_text_in_its_place_says_how_it_was_read(text, options, level, expected):
    with pytest.warns(UserWarning, match=f"enabled='{text}', and goes on at {level}"):
        assert dtypes(text, **options)[0] == expected


@pytest.mark.parametrize(("level", "expected"), [("O1", (SINGLE, BFLOAT)), ("O2", (BFLOAT, BFLOAT))])
def test_bf16_takes_each_level_to_its_twin(level, expected, monkeypatch):
    monkeypatch.setenv("SHIM_BF16", "1")
    assert dtypes(opt_level=level) == expected


def test_bf16_keeps_the_scripts_own_options(monkeypatch):
    monkeypatch.setenv("SHIM_BF16", "1")
    assert dtypes(opt_level="O2", cast_model_type=HALF, master_weights=False) == (BFLOAT, BFLOAT)
    assert amp._amp_state.opt_properties.master_weights is False


def test_bf16_says_where_it_has_no_effect(monkeypatch):
    monkeypatch.setenv("SHIM_BF16", "1")
    with pytest.warns(UserWarning, match="--bf16 has no effect at O3"):
        assert dtypes(opt_level="O3") == (HALF, HALF)


def test_an_override_that_starts_casting_the_model_says_what_changes(monkeypatch):
    monkeypatch.setenv("SHIM_OPT_LEVEL", "O5")
    with pytest.warns(UserWarning, match="asks for O1.*casts it to bfloat16. An EMA"):
        assert dtypes(opt_level="O1") == (BFLOAT, BFLOAT)
    assert dtypes(opt_level="O2") == (BFLOAT, BFLOAT)


def test_a_variable_that_is_neither_yes_nor_no_is_refused(monkeypatch):
    monkeypatch.setenv("SHIM_BF16", "bf16")
    with pytest.raises(RuntimeError, match=r"SHIM_BF16='bf16' is not valid\. Set it to 1 or 0"):
        dtypes()
