import argparse
import io
import os
import pathlib
import pickle

import numpy as np
import pytest
import torch

from shim.torch_private import RELEASE

pytestmark = pytest.mark.skipif(RELEASE < (2, 6), reason="torch.load opens anything")
OPENS_OLD_FORMAT = RELEASE < (2, 16)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "last.pt"


@pytest.mark.parametrize("is_zip", [True, False] if OPENS_OLD_FORMAT else [True])
def test_plain_data_loads_from_a_path_or_the_middle_of_a_file(path, is_zip):
    saved = {
        "args": argparse.Namespace(lr=np.float64(0.1), data=pathlib.Path("a/b"), steps=range(3)),
        "best": [np.float32(2), np.int64(3), np.bool_(True), np.str_("a")],
        "rng": np.random.RandomState(0).get_state(),
        "weight": torch.ones(2),
    }
    torch.save(saved, path, _use_new_zipfile_serialization=is_zip)
    before = b"" if is_zip else b"header"
    file = io.BytesIO(before + path.read_bytes())
    file.seek(len(before))
    for loaded in (torch.load(path, "cpu"), torch.load(f=str(path)), torch.load(file)):
        assert repr(loaded) == repr(saved)


@pytest.mark.filterwarnings("ignore:numpy.core:DeprecationWarning")
def test_arrays_that_numpy_1_saved_load(path, monkeypatch):
    torch.save([np.arange(2), np.float32(2)], path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    if not OPENS_OLD_FORMAT:
        with pytest.raises(pickle.UnpicklingError, match=r"format of torch 1\.6 .* --trust-checkpoints"):
            torch.load(path)
        monkeypatch.setenv("SHIM_TRUST_CHECKPOINTS", "1")
    assert repr(torch.load(path)) == repr([np.arange(2), np.float32(2)])


@pytest.mark.parametrize(
    "holder", [list, lambda items: np.array(items, object), lambda items: argparse.Namespace(a=items)]
)
def test_code_in_a_file_runs_only_when_the_user_trusts_it(path, tmp_path, monkeypatch, holder):
    torch.save(holder([Touching(tmp_path / "ran")]), path)
    with pytest.raises(pickle.UnpicklingError, match=r"last\.pt holds .* --trust-checkpoints"):
        torch.load(path)
    monkeypatch.setenv("SHIM_TRUST_CHECKPOINTS", "1")
    with pytest.raises(pickle.UnpicklingError):
        torch.load(path, weights_only=True)
    assert not (tmp_path / "ran").exists()
    torch.load(path)
    assert (tmp_path / "ran").exists()


def test_a_file_cannot_build_an_array_of_objects_by_hand(path):
    class Objects:
        def __reduce__(self):
            return np.ndarray, ((1,), "O")

    torch.save(Objects(), path)
    with pytest.raises(pickle.UnpicklingError, match=r"holds numpy\.ndarray"):
        torch.load(path)


def test_the_scripts_own_allow_list_is_used_and_left_as_it_was(path):
    torch.save([argparse.Namespace(), np.float32(1), torch.nn.ReLU()], path)
    with torch.serialization.safe_globals([argparse.Namespace, torch.nn.ReLU]):
        before = set(torch.serialization.get_safe_globals())
        assert isinstance(torch.load(path)[2], torch.nn.ReLU)
        assert set(torch.serialization.get_safe_globals()) == before


def test_numpy_opens_pickled_objects_only_when_the_user_trusts_them(tmp_path, monkeypatch):
    np.save(tmp_path / "a.npy", {"a": 1})
    with pytest.raises(ValueError, match="allow_pickle=False"):
        np.load(tmp_path / "a.npy")
    monkeypatch.setenv("SHIM_TRUST_CHECKPOINTS", "1")
    assert np.load(tmp_path / "a.npy").item() == {"a": 1}
    with pytest.raises(ValueError, match="allow_pickle=False"):
        np.load(tmp_path / "a.npy", allow_pickle=False)
