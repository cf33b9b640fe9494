import importlib
import importlib.metadata
import importlib.util
import pickle
import sys

import pytest

import shim

CURRENT_APEX = {
    "apex/__init__.py": "from . import optimizers, normalization\nHELPER = 'nvidia'",
    "apex/optimizers/__init__.py": "FusedAdam = 'nvidia'",
    "apex/normalization/__init__.py": "FusedLayerNorm = 'nvidia'",
    "apex/multi_tensor_apply/__init__.py": "multi_tensor_applier = 'nvidia'",
    "apex/contrib/__init__.py": "",
    "apex/contrib/xentropy.py": "from apex import HELPER",
    "apex-0.1+built.dist-info/METADATA": "Name: apex\nVersion: 0.1+built",
}
EXTENSIONS = {"amp_C.py": "MAKER = 'nvidia'", "apex_C.py": "MAKER = 'nvidia'", "fused_layer_norm_cuda.py": ""}
OLD_APEX = {
    **CURRENT_APEX,
    **EXTENSIONS,
    "apex/__init__.py": "from torch._six import string_classes",
    "apex/amp/__init__.py": "",
    "apex/contrib/xentropy.py": "HELPER = 'nvidia'",
}
PYRAMID_APEX = {
    "apex/__init__.py": "import pyramid",
    "apex/views.py": "",
    "apex-0.9.10.dev0.dist-info/METADATA": "Name: apex\nVersion: 0.9.10.dev0",
}


def ours(path):
    module, _, attribute = path.partition(":")
    module = importlib.import_module(module)
    return getattr(module, attribute) if attribute else module


@pytest.mark.parametrize("name", ["apex", "amp_C", "apex_C"])
def test_nothing_is_importable_until_asked(name):
    assert importlib.util.find_spec(name) is None
    shim.install()
    assert importlib.util.find_spec(name) is not None
    assert name not in sys.modules


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("from apex import amp as x", "shim"),
        ("import apex.amp as x", "shim"),
        ("import apex.amp; x = apex.amp", "shim"),
        ("import apex; x = apex.amp", "shim"),
        ("from apex import *; x = amp", "shim"),
        ("import importlib; x = importlib.import_module('apex.amp')", "shim"),
        ("from apex.amp import initialize as x", "shim:initialize"),
        ("from apex.amp.frontend import initialize as x", "shim:initialize"),
        ("from apex.amp.frontend import state_dict as x", "shim:state_dict"),
        ("from apex.amp import amp; x = amp.half_function", "shim:half_function"),
        ("from apex.amp import handle; x = handle.scale_loss", "shim:scale_loss"),
        ("from apex.amp.handle import disable_casts as x", "shim:disable_casts"),
        ("from apex.amp import _amp_state as x", "shim._amp_state:_amp_state"),
        ("from apex.amp._amp_state import _amp_state as x", "shim._amp_state:_amp_state"),
        ("import apex.amp._amp_state; x = apex.amp._amp_state", "shim._amp_state:_amp_state"),
        ("import apex; x = apex.amp._initialize.applier", "shim._initialize:applier"),
        ("from apex.amp import lists; x = lists.functional_overrides", "shim.lists:functional_overrides"),
        ("import apex.amp.lists.functional_overrides as x", "shim.lists:functional_overrides"),
        ("import apex; x = apex.parallel.SyncBatchNorm", "shim.parallel:SyncBatchNorm"),
        ("from apex.parallel.LARC import LARC as x", "shim.parallel.LARC:LARC"),
        ("from apex.parallel import LARC as x", "shim.parallel.LARC"),
        ("from apex.parallel.distributed import flat_dist_call as x", "shim.parallel.distributed:flat_dist_call"),
        ("from apex.parallel.optimized_sync_batchnorm import SyncBatchNorm as x", "shim.parallel:SyncBatchNorm"),
        ("import apex; x = apex.optimizers", "shim.optimizers"),
        ("from apex.optimizers.fused_adam import FusedAdam as x", "shim.optimizers:FusedAdam"),
        ("import apex.optimizers.fused_sgd; x = apex.optimizers.fused_sgd.FusedSGD", "shim.optimizers:FusedSGD"),
        ("import apex.normalization.fused_layer_norm as x", "shim.normalization.fused_layer_norm"),
        ("from apex.fp16_utils import *; x = network_to_half", "shim.fp16_utils:network_to_half"),
        ("from apex.fp16_utils.fp16util import to_python_float as x", "shim.fp16_utils:to_python_float"),
        ("from apex import multi_tensor_apply as x", "shim.multi_tensor_apply"),
        (
            "from apex.multi_tensor_apply.multi_tensor_apply import MultiTensorApply as x",
            "shim.multi_tensor_apply:MultiTensorApply",
        ),
        ("import amp_C as x", "shim.amp_C"),
        ("from apex_C import flatten as x", "shim.apex_C:flatten"),
    ],
)
def test_every_form_of_import_gives_shims_own_object(statement, expected):
    shim.install()
    names = {}
    exec(statement, names)
    assert names["x"] is ours(expected)
    assert shim._amp_state is ours("shim._amp_state:_amp_state")
    assert shim.__spec__.name == shim.__name__ == "shim"


def test_a_pickle_that_names_apexs_classes_loads():
    shim.install()
    loaded = pickle.loads(b"capex.normalization.fused_layer_norm\nFusedLayerNorm\n.")
    assert loaded is shim.normalization.FusedLayerNorm


@pytest.mark.parametrize(
    "statement",
    [
        "import apex.contrib.nccl_allocator",
        "from apex import transformer",
        "from apex.fused_dense import FusedDense",
        "from apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam",
        "import apex.amp.no_such_file",
        "from apex.optimizers import NoSuchOptimizer",
        "import fused_adam_cuda",
    ],
)
def test_the_rest_of_apex_raises_import_error(statement):
    shim.install()
    with pytest.raises(ImportError):
        exec(statement, {})


def test_probes_for_the_rest_of_apex_say_no():
    shim.install()
    assert importlib.util.find_spec("apex.transformer") is None
    assert not hasattr(importlib.import_module("apex"), "transformer")


def test_spec_and_version_are_found_before_and_after_the_import():
    with pytest.raises(importlib.metadata.PackageNotFoundError):
        importlib.metadata.version("apex")
    shim.install()
    for _ in range(2):
        assert importlib.util.find_spec("apex").name == "apex"
        assert importlib.util.find_spec("apex.amp") is not None
        assert importlib.metadata.version("apex") == "0.1"
        importlib.import_module("apex.amp")
    assert "apex" not in [distribution.metadata["Name"] for distribution in importlib.metadata.distributions()]


@pytest.mark.parametrize("imported_first", [False, True])
def test_current_apex_gains_what_it_lacks_and_keeps_the_rest(site, imported_first):
    folder = site({**CURRENT_APEX, **EXTENSIONS})
    if imported_first:
        import apex
    shim.install()
    import amp_C
    import apex
    import apex_C
    from apex.contrib import xentropy

    assert (apex.amp, apex.parallel, apex.fp16_utils) == (shim, shim.parallel, shim.fp16_utils)
    assert apex.optimizers.FusedAdam == apex.normalization.FusedLayerNorm == xentropy.HELPER == "nvidia"
    assert apex.multi_tensor_apply.multi_tensor_applier == amp_C.MAKER == apex_C.MAKER == "nvidia"
    assert apex.__file__ == str(folder / "apex" / "__init__.py")
    assert importlib.metadata.version("apex") == "0.1+built"


@pytest.mark.parametrize("files", [CURRENT_APEX, OLD_APEX], ids=["without its extensions", "with its own amp"])
def test_an_apex_whose_layers_cannot_work_gets_shims(site, files):
    site(files)
    shim.install()
    import amp_C
    import apex
    from apex.contrib import xentropy

    assert (apex.amp, apex.optimizers, apex.normalization) == (shim, shim.optimizers, shim.normalization)
    assert amp_C is ours("shim.amp_C")
    assert xentropy.HELPER == "nvidia"


def test_the_unrelated_apex_of_pypi_is_named_and_hidden(site):
    folder = site(PYRAMID_APEX)
    shim.install()
    with pytest.warns(UserWarning, match=r"not NVIDIA Apex.*Pyramid.*pip uninstall apex") as caught:
        from apex import amp
    assert amp is shim
    assert str(folder) in str(caught[0].message)
    assert importlib.util.find_spec("apex.views") is None
    assert importlib.metadata.version("apex") == "0.1"


def test_a_clone_of_apex_beside_the_script_is_no_package(site):
    site({"apex/setup.py": "", "apex/apex/__init__.py": ""})
    shim.install()
    from apex import amp

    assert amp is shim


@pytest.mark.parametrize("files", [OLD_APEX, PYRAMID_APEX], ids=["old", "unrelated"])
def test_installing_too_late_is_refused_and_changes_nothing(site, files):
    site({**files, "apex/__init__.py": ""})
    importlib.import_module("apex")
    finders = list(sys.meta_path)
    with pytest.raises(RuntimeError, match="before the first `import apex`"):
        shim.install()
    assert sys.meta_path == finders
